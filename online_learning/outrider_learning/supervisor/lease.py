"""One trainer's hold on the registry's lease, which decides who may train."""

import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from outrider_learning.registry.registry import Registry
from outrider_learning.registry.state import Lease, State

Result = TypeVar("Result")
DescribeTrainer = Callable[[State], dict[str, Any]]  # returns the trainer's entry for /admin/status

_LEASE_S, _HEARTBEAT_S = 10.0, 2.0


class LeaseHolder:
    def __init__(self) -> None:
        self.token: str | None = None  # None until the first attempt to take the lease
        self._next_heartbeat = 0.0

    @property
    def needs_heartbeat(self) -> bool:
        return time.monotonic() > self._next_heartbeat

    def take(self, registry: Registry, describe: DescribeTrainer) -> None:
        """Takes the lease with a new token. Raises Conflict if another trainer holds it."""
        token, expires = uuid.uuid4().hex, time.time() + _LEASE_S
        self.token, self._next_heartbeat = token, 0.0
        registry.update(lambda state: state.take_lease(Lease(token=token, expires=expires, trainer=describe(state))))

    def update(self, registry: Registry, change: Callable[[State], Result], describe: DescribeTrainer) -> Result:
        """Applies `change` and renews the lease in one compare-and-set. Raises Conflict if the lease was lost."""

        def fenced(state: State) -> Result:
            state.require_lease(self.token)
            result = change(state)
            assert state.lease is not None
            state.lease.expires = time.time() + _LEASE_S
            state.lease.trainer = describe(state)
            return result

        self._next_heartbeat = time.monotonic() + _HEARTBEAT_S
        return registry.update(fenced)
