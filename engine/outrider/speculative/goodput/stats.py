"""The controller's statistics: where a step's time went, and why requests went without a drafter."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

_RECENT_FADE = 0.98  # for each step


class Fallback(StrEnum):
    """Why a decoding request went a step without a drafter that it could have used."""

    LOAD = "load"  # at this batch size, verifying its draft tokens would cost more than they gain
    LOW_ACCEPTANCE = "low_acceptance"
    SLOW_CALL = "slow_call"  # merely reaching the drafter takes much of a step
    CATCH_UP = "catch_up"  # its prefill would cost more than it can save in the rest of the reply
    ALREADY_GUESSED = "already_guessed"  # a free drafter is sure enough
    OUTBID = "outbid"  # another drafter is expected to gain more
    FIRST_TOKEN_PENDING = "first_token_pending"  # its prefill would delay another request's first token
    NO_GUESS = "no_guess"  # no match, no room in its cache, or still prefilling
    BATCH_FULL = "batch_full"
    FAILED = "failed"
    UNAVAILABLE = "unavailable"  # it has no weights yet, or its replica is dead, restarting or past a deadline
    SWITCHED_OFF = "switched_off"


@dataclass
class ControllerStats:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by phase
    lengths: Counter[int] = field(default_factory=Counter)  # request-steps by the number of nodes verified
    # Request-steps, by drafter and reason.
    fallbacks: defaultdict[str, Counter[Fallback]] = field(default_factory=lambda: defaultdict(Counter))
    plain_seconds: float = 0.0  # predicted for the same tokens without speculation
    num_steps: int = 0
    _recent: list[float] = field(default_factory=lambda: [0.0] * 4)

    def add_control(self, seconds: float) -> None:
        """Plain decoding schedules and samples too. It is charged that once, which favours it, as it has more steps."""
        self.seconds["control"] += seconds
        self.plain_seconds += seconds

    def compare(self, predicted_tokens: float, predicted_seconds: float, tokens: int, seconds: float) -> None:
        latest = (predicted_tokens, predicted_seconds, tokens, seconds)
        self._recent = [total * _RECENT_FADE + value for total, value in zip(self._recent, latest, strict=True)]

    def describe(self) -> dict[str, Any]:
        predicted_tokens, predicted_seconds, tokens, seconds = self._recent
        return {
            "steps": self.num_steps,
            "predicted_goodput": predicted_tokens / predicted_seconds if predicted_seconds else None,
            "measured_goodput": tokens / seconds if seconds else None,
            "seconds": dict(self.seconds),
            "plain_seconds": self.plain_seconds,
            "lengths": {str(length): count for length, count in sorted(self.lengths.items())},
            "fallbacks": {
                drafter: {reason.value: count for reason, count in reasons.items()}
                for drafter, reasons in self.fallbacks.items()
            },
        }
