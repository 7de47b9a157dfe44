"""Admission control: the limit on running and queued requests. Each choice of a request takes one slot."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from outrider_services.gateway.errors import ApiError

_TENANT_SHARE = 0.75  # the most that one tenant may take of the slots that the others leave free


class Admission:
    """Used from one event loop, so it needs no lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.num_rejected = 0
        self._slots_by_tenant: Counter[str] = Counter()

    @property
    def in_use(self) -> int:
        return self._slots_by_tenant.total()

    @contextmanager
    def reserve(self, count: int, param: str, tenant: str, *, is_shared: bool) -> Iterator[None]:
        """Holds `count` slots for the block, or raises ApiError. `param` is the field that asks for that many.

        Where tenants share the server, none of them can take every slot.
        """
        if count > (most := self._allowance(self.limit, is_shared)):  # a 429 would invite retries that cannot succeed
            raise ApiError(400, f"{param} asks for {count} choices; this server takes {most} at once", param)
        left_by_others = self.limit - self.in_use + self._slots_by_tenant[tenant]
        if self._slots_by_tenant[tenant] + count > self._allowance(left_by_others, is_shared):
            self.num_rejected += 1
            is_full = self.in_use + count > self.limit
            cause = "the server is at" if is_full else "this key has its share of"
            message = f"{cause} the limit of {self.limit} requests; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._slots_by_tenant[tenant] += count
        try:
            yield
        finally:
            self._slots_by_tenant[tenant] -= count

    @staticmethod
    def _allowance(free_slots: int, is_shared: bool) -> int:
        return max(min(1, free_slots), int(free_slots * _TENANT_SHARE)) if is_shared else free_slots
