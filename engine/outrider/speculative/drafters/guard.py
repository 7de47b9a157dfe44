"""Keeps a drafter's faults from the engine, and rests one that keeps failing."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from outrider.errors import first_line

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_LONGEST_REST = 1024  # steps
_FORGIVEN_AFTER = 256  # steps after a rest, with no fault


@dataclass(slots=True)
class _Fault:
    message: str
    rest: int  # steps, which double with each fault
    until: float  # the first step after the rest


class Guard:
    """A resting drafter is asked for no guesses. Its other hooks still run, so that it can free what it holds."""

    def __init__(self, on_fault: Callable[[str], None]) -> None:
        """`on_fault` gets the drafter's name when a rest begins."""
        self._on_fault = on_fault
        self._faults: dict[str, _Fault] = {}
        self._step = 0

    @property
    def error(self) -> str | None:
        return next((fault.message for fault in self._faults.values()), None)

    def begin_step(self) -> None:
        self._step += 1
        if self._faults:
            recent = self._step - _FORGIVEN_AFTER
            self._faults = {name: fault for name, fault in self._faults.items() if fault.until > recent}

    def is_resting(self, name: str) -> bool:
        return name in self._faults and self._step < self._faults[name].until

    def call(self, name: str, hook: Callable[..., Result], *arguments: Any) -> Result | None:
        """None if it raises."""
        try:
            return hook(*arguments)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            if not self.is_resting(name):
                self._begin_rest(name, error)
            return None

    def require(self, name: str, hook: Callable[[], object]) -> None:
        """For a hook without which the drafter must never guess again."""

        def succeeds() -> bool:
            hook()
            return True

        if not self.call(name, succeeds):
            self._faults[name].until = math.inf

    def _begin_rest(self, name: str, error: BaseException) -> None:
        last, message = self._faults.get(name), f"the {name} drafter failed: {first_line(error)}"
        rest = min(2 * last.rest, _LONGEST_REST) if last else 1
        self._faults[name] = _Fault(message, rest, self._step + rest)
        self._on_fault(name)
        if last is None or last.message != message:
            logger.error("the %s drafter failed; decoding goes on without it for a while", name, exc_info=error)
