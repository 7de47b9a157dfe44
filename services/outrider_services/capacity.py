"""The bound on running and queued requests."""

from collections.abc import Iterator
from contextlib import contextmanager

from outrider_services.errors import ApiError


class Capacity:
    """Used from one event loop, so it needs no lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.in_use = 0
        self.refused = 0

    @contextmanager
    def reserve(self, num_prompts: int) -> Iterator[None]:
        if num_prompts > self.limit:  # a 429 would invite retries that can never succeed
            raise ApiError(400, f"prompt holds {num_prompts} prompts; this server takes {self.limit}", "prompt")
        if self.in_use + num_prompts > self.limit:
            self.refused += 1
            message = f"the server is at its limit of {self.limit} requests; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self.in_use += num_prompts
        try:
            yield
        finally:
            self.in_use -= num_prompts
