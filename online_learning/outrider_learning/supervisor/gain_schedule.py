"""Decides when the gain is measured by itself. A job of the main drafter measures it in any case."""

import time

from outrider_learning.registry.state import State

_SETTLE_S = 60  # after a pin, a rollback or a purge, since an operator often makes several changes in a row


class GainSchedule:
    """A measurement that fails is not repeated unasked until other versions serve."""

    def __init__(self, drafter: str) -> None:
        """`drafter` is the main one."""
        self._drafter = drafter
        self._serving: dict[str, str] | None = None
        self._changed_at = 0.0
        self._has_tried = False  # with these versions

    def is_due(self, state: State) -> bool:
        if (serving := state.drafts.serving(self._drafter)) != self._serving:
            self._serving, self._changed_at, self._has_tried = serving, time.monotonic(), False
        if not state.gains or (state.gain_error and self._has_tried):
            return state.gain_is_wanted
        is_current = state.gain_is_current and state.gains[-1].drafter == self._drafter
        return state.gain_is_wanted or (not is_current and time.monotonic() >= self._changed_at + _SETTLE_S)

    def note_start(self) -> None:
        self._has_tried = True
