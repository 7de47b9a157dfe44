"""Decides whether a drafter without a cost model, such as lookup, is worth the time that the device waits for it."""

from dataclasses import dataclass

_FADE = 0.9  # for each step in which it is asked
_NEGLIGIBLE_SHARE = 0.01  # of a step's time
_TRIAL_STEPS = 3  # in a row, since what is drafted ahead shows its gain only a step later
_TRIAL_SHARE = 0.005  # of the time of the steps without it


@dataclass(slots=True)
class HostDrafterRecord:
    """Recent totals. While the host works ahead of the device, the seconds are next to none."""

    num_requests: float = 0.0
    seconds: float = 0.0
    gain: float = 0.0  # the tokens that only its nodes were expected to bring, less the price of verifying them
    _saved_seconds: float = 0.0
    _trial_steps: int = 0

    def observe(self, num_requests: int, seconds: float, gain: float) -> None:
        self.num_requests = self.num_requests * _FADE + num_requests
        self.seconds = self.seconds * _FADE + seconds
        self.gain = self.gain * _FADE + gain

    def is_worth_asking(self, num_requests: int, step_seconds: float, tokens_per_second: float) -> bool:
        """Call it once a step. A drafter that is not worth it still gets a trial now and then."""
        seconds = self.seconds * num_requests / max(self.num_requests, 1e-9)
        if seconds <= _NEGLIGIBLE_SHARE * step_seconds or self.gain >= self.seconds * tokens_per_second:
            return True
        self._saved_seconds += _TRIAL_SHARE * step_seconds
        if self._saved_seconds > _TRIAL_STEPS * seconds:
            self._saved_seconds, self._trial_steps = 0.0, _TRIAL_STEPS
        self._trial_steps -= 1
        return self._trial_steps >= 0
