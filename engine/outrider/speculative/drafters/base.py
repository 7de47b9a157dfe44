"""The interface of a drafter: the job that it is given for each request, and the trees that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from outrider.core.batch import BatchShape
from outrider.core.block_manager import BlockTable, cache_slot
from outrider.names import SHARED
from outrider.sampling.sampler import Row, Sampler
from outrider.speculation_params import Speculation
from outrider.speculative.goodput.pacing import Pacing
from outrider.tree import TokenTree


@dataclass(slots=True)
class DraftJob:
    """All that a drafter needs for one request: whatever else it keeps, it can rebuild from this."""

    request_id: str
    tokens: Sequence[int]  # the prompt, then the reply so far
    prediction: Sequence[int]  # what the client expects the reply to be
    scope: bytes  # nothing learned from a request may serve another scope
    sampler: Sampler
    speculation: Speculation
    shape: tuple[int, ...]  # the most children that a node may have, at each depth
    target: BlockTable | None = None  # the request's blocks in the target's cache, for a drafter in its process
    domain: str = SHARED
    num_tokens_left: int = 0
    is_forgotten: bool = False  # its tenant was purged, so nothing of it may be kept after it ends

    @property
    def is_adaptive(self) -> bool:
        """Whether the controller decides how much of the shape is filled. If not, all of it is."""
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


class ExpansionPolicy(Protocol):
    def __call__(
        self, trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], num_other_tokens: int
    ) -> Mapping[str, list[int]]:
        """Returns, by request id, the leaves of the adaptive trees that the next draft pass should expand.

        `num_other_tokens` are in that pass already, for requests with a fixed shape.
        """


class Drafter(ABC):
    """Proposes a tree of draft tokens for each request. A step calls these methods in the order listed here."""

    samples = False  # whether it can draw its tokens from a distribution, as the rejection rule needs
    uses_main_weights = False  # whether its tokens come from the main drafter's weights, under another name

    def __init__(self) -> None:
        self._output = DraftOutput()

    def refresh(self) -> None:
        """Applies what has happened outside the engine since the last call, such as a replica connecting."""
        return

    def is_wanted(self) -> bool:
        """Whether it takes part in steps at present. One that does not is left out of the fallback counts too."""
        return True

    def serves(self, job: DraftJob) -> bool:
        """Whether it can draft for this request."""
        return True

    def is_available(self) -> bool:
        """False while it has no weights or no connection. Its requests are then counted as `unavailable`."""
        return True

    def prepare(self, job: DraftJob) -> None:
        """Brings its state for a request up to date with the tokens that were accepted. It runs no forward pass."""
        return

    def num_uncomputed(self, job: DraftJob) -> int:
        """How many of the request's tokens it must prefill before it can draft. It changes nothing."""
        return 0

    @abstractmethod
    def submit(self, jobs: Sequence[DraftJob], pacing: Pacing) -> None:
        """Starts drafting for the prepared jobs that the controller chose. A local drafter finishes here too."""

    def collect(self) -> DraftOutput:
        return self._output

    def flush(self) -> None:
        """Called when every drafter has been asked, just before the target's forward pass."""
        return

    def release(self, request_id: str) -> None:
        """Drops its state for a request, which it may never have seen."""
        self._output.trees.pop(request_id, None)

    def forget(self, owner: bytes) -> None:
        """Drops what it keeps for a tenant's scopes. The tenant's running requests must add nothing more."""
        return

    def stats(self) -> dict[str, Any]:
        return {}


class RemembersReplies(Drafter):
    """A drafter that keeps finished replies, to draft from them later."""

    @abstractmethod
    def remember(self, job: DraftJob) -> None:
        """Offers a finished request that may be kept."""

    @abstractmethod
    def forget_all(self) -> None: ...


class UsesSpareTokens(Drafter):
    """A drafter that adds tokens to the target's forward pass in order to read their logits."""

    @abstractmethod
    def add_spare_tokens(self, trees: dict[str, TokenTree], num_spare: int) -> None:
        """Appends nodes to the trees to verify. `num_spare` more tokens would hardly slow the forward pass."""

    @abstractmethod
    def read_logits(self, request_id: str, logits: Sequence[Row]) -> None:
        """Takes the target's logits after the request's last token, then after each node that was verified."""
