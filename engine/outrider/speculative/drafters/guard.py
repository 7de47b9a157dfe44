"""Keeps a drafter's exceptions from the engine, and backs off from a drafter that keeps failing."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from outrider.errors import first_line

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_LONGEST_BACK_OFF = 1024  # steps
_RESET_AFTER = 256  # steps without a fault after a back-off, which reset its length


@dataclass(slots=True)
class _Fault:
    message: str
    back_off: int  # in steps; it doubles with each fault
    until: float  # the first step after the back-off


class DrafterFaultGuard:
    """During its back-off a drafter is not asked to draft. Its other hooks still run, so that it can free memory."""

    def __init__(self, on_fault: Callable[[str], None]) -> None:
        """`on_fault` gets the drafter's name when a back-off begins."""
        self._on_fault = on_fault
        self._faults: dict[str, _Fault] = {}
        self._step = 0

    @property
    def error(self) -> str | None:
        return next((fault.message for fault in self._faults.values()), None)

    def begin_step(self) -> None:
        self._step += 1
        if self._faults:
            recent = self._step - _RESET_AFTER
            self._faults = {name: fault for name, fault in self._faults.items() if fault.until > recent}

    def is_backing_off(self, name: str) -> bool:
        return name in self._faults and self._step < self._faults[name].until

    def call(self, name: str, hook: Callable[..., Result], *arguments: Any) -> Result | None:
        """Returns the hook's result, or None if it raises."""
        try:
            return hook(*arguments)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            if not self.is_backing_off(name):
                self._begin_back_off(name, error)
            return None

    def require(self, name: str, hook: Callable[[], object]) -> None:
        """Calls a hook that must succeed, such as a purge. If it fails, the drafter never drafts again."""

        def succeeds() -> bool:
            hook()
            return True

        if not self.call(name, succeeds):
            self._faults[name].until = math.inf

    def _begin_back_off(self, name: str, error: BaseException) -> None:
        last, message = self._faults.get(name), f"the {name} drafter failed: {first_line(error)}"
        back_off = min(2 * last.back_off, _LONGEST_BACK_OFF) if last else 1
        self._faults[name] = _Fault(message, back_off, self._step + back_off)
        self._on_fault(name)
        if last is None or last.message != message:
            logger.error("the %s drafter failed; decoding goes on without it for a while", name, exc_info=error)
