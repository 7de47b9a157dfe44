"""Decides when the gain is measured by itself. A job of the main drafter measures it in any case."""

import time

from outrider_learning.registry.state import State

_SETTLE_S = 60  # after a pin, a rollback or a purge, since an operator often makes several changes in a row


class GainSchedule:
    def __init__(self) -> None:
        self._outdated_since: float | None = None

    def is_due(self, state: State) -> bool:
        if not state.gains or state.gain_is_current or state.gain_error:
            self._outdated_since = None
            return state.gain_is_wanted
        self._outdated_since = self._outdated_since or time.monotonic()
        return state.gain_is_wanted or time.monotonic() > self._outdated_since + _SETTLE_S
