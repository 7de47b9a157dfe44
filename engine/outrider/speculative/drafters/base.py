"""What every drafter is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from outrider.core.batch import BatchShape
from outrider.core.block_manager import BlockTable, cache_slot
from outrider.names import SHARED
from outrider.sampling.sampler import Row, Sampler
from outrider.speculation import Speculation
from outrider.speculative.goodput.pacing import Pacing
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
    target: BlockTable | None = None  # the request's share of the target's cache, for a drafter in its process
    domain: str = SHARED
    num_tokens_left: int = 0
    is_forgotten: bool = False  # its tenant was purged, so nothing of it may outlast it

    @property
    def is_paced(self) -> bool:
        """Whether the pacer decides how much of the shape is filled."""
        return self.speculation.shape is None

    def target_slot(self, position: int) -> int:
        assert self.target is not None
        return cache_slot(self.target.blocks, position)

    @property
    def target_is_current(self) -> bool:
        """Whether the target's cache holds all but the last token, which it does not just after a preemption."""
        return self.target is not None and self.target.num_computed == len(self.tokens) - 1


@dataclass(slots=True)
class DraftOutput:
    trees: dict[str, TokenTree] = field(default_factory=dict)  # by request id; a request may be left out
    passes: list[BatchShape] = field(default_factory=list)  # the forward passes that they took


class Pacer(Protocol):
    def __call__(
        self, trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], other_rows: int
    ) -> Mapping[str, list[int]]:
        """Of the paced trees' leaves, those worth expanding in a pass that already has `other_rows`."""


class Drafter(ABC):
    samples = False  # whether it can draw its guesses from a distribution, as the rejection rule needs
    speaks_for_main = False  # whether its guesses come from the main drafter's weights

    def refresh(self) -> None:
        """Takes in what has happened outside the engine since the last call."""
        return

    def is_wanted(self) -> bool:
        """Whether it has any part in this engine at present."""
        return True

    def is_available(self) -> bool:
        return True

    def serves(self, job: DraftJob) -> bool:
        return True

    def backlog(self, job: DraftJob) -> int:
        """How many tokens it must run through a model before it can guess."""
        return 0

    @abstractmethod
    def submit(self, jobs: Sequence[DraftJob], pacing: Pacing) -> None:
        """Starts a step's drafting."""

    @abstractmethod
    def collect(self) -> DraftOutput: ...

    def flush(self) -> None:
        """Called when every drafter has been asked, just before the target's pass."""
        return

    def add_rows(self, trees: dict[str, TokenTree], num_spare: int) -> None:
        """May append nodes of its own to the trees that the target will verify. So many cost next to nothing."""
        return

    def read_rows(self, request_id: str, logits: Sequence[Row]) -> None:
        """The target's row for a request's root, then one for each node that there was room for."""
        return

    def remember(self, job: DraftJob) -> None:
        """Offers a finished request that may be kept."""
        return

    def forget_all(self) -> None:
        """Drops whatever `remember` kept."""
        return

    def forget(self, owner: bytes) -> None:
        """Drops whatever it keeps for the scopes that start so. Their present requests must add nothing more."""
        return

    def release(self, request_id: str) -> None:
        """Forgets a request, which it may never have seen."""
        return

    def stats(self) -> dict[str, Any]:
        return {}
