"""What every drafter is asked, and what it answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from outrider.batch import PassShape
from outrider.sampling import Sampler
from outrider.speculation import Speculation
from outrider.tree import TokenTree


@dataclass(slots=True)
class DraftJob:
    """All that a drafter needs for one request: whatever else it keeps, it can rebuild from this."""

    request_id: str
    tokens: Sequence[int]
    prediction: Sequence[int]  # what the client expects the reply to be
    scope: bytes  # nothing learned from a request may serve another scope
    sampler: Sampler
    speculation: Speculation
    shape: tuple[int, ...]  # the most children that a node may have, at each depth

    @property
    def is_paced(self) -> bool:
        """Whether the pacer decides how much of the shape is filled."""
        return self.speculation.shape is None


@dataclass(slots=True)
class Guesses:
    trees: dict[str, TokenTree] = field(default_factory=dict)  # by request id; a request may be left out
    passes: list[PassShape] = field(default_factory=list)  # the forward passes that they took


class Pacer(Protocol):
    def __call__(
        self, trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], other_rows: int
    ) -> Mapping[str, list[int]]:
        """Of the paced trees' leaves, those worth expanding in a pass that already has `other_rows`."""


class Drafter(Protocol):
    samples: bool  # whether it can draw its guesses from a distribution, as the rejection rule needs
    is_trained: bool  # whether its misses are logged for the trainer

    def backlog(self, job: DraftJob) -> int | None:
        """How many tokens it must run through a model before it can guess. None if the request is too long for it."""

    def submit(self, jobs: Sequence[DraftJob], pacer: Pacer) -> None:
        """Starts a step's drafting."""

    def collect(self) -> Guesses: ...

    def remember(self, job: DraftJob) -> None:
        """Offers a finished request that may be kept."""

    def forget_all(self) -> None:
        """Drops whatever `remember` kept."""

    def release(self, request_id: str) -> None:
        """Forgets a request, which it may never have seen."""

    def stats(self) -> dict[str, int]: ...
