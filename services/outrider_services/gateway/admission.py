"""The bound on running and queued requests."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from outrider_services.gateway.errors import ApiError

_SHARE = 0.75  # of the places that other tenants leave free


class Admission:
    """Used from one event loop, so it needs no lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.refused = 0
        self._held: Counter[str] = Counter()

    @property
    def in_use(self) -> int:
        return self._held.total()

    @contextmanager
    def reserve(self, count: int, param: str, tenant: str, *, is_shared: bool) -> Iterator[None]:
        """`param` is the field that asks for this many places. Where tenants share the server, none can take all."""
        if count > (most := self._allowance(self.limit, is_shared)):  # a 429 would invite retries that cannot succeed
            raise ApiError(400, f"{param} asks for {count} choices; this server takes {most} at once", param)
        left_by_others = self.limit - self.in_use + self._held[tenant]
        if self._held[tenant] + count > self._allowance(left_by_others, is_shared):
            self.refused += 1
            is_full = self.in_use + count > self.limit
            cause = "the server is at" if is_full else "this key has its share of"
            message = f"{cause} the limit of {self.limit} requests; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._held[tenant] += count
        try:
            yield
        finally:
            self._held[tenant] -= count

    @staticmethod
    def _allowance(places: int, is_shared: bool) -> int:
        return max(min(1, places), int(places * _SHARE)) if is_shared else places
