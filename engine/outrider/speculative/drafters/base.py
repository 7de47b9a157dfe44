"""The interface of a drafter: the job that it is given for each request, and the trees that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.core.batch import BatchShape
from outrider.core.block_manager import BlockTable
from outrider.names import SHARED
from outrider.sampling.sampler import Sampler
from outrider.speculation_params import Speculation
from outrider.speculative.drafters.host_trees import HostTrees
from outrider.speculative.goodput.plan import DraftPlan
from outrider.step.records import Accepted
from outrider.step.trees import TreeBatch
from outrider.tree import TokenTree


@dataclass(slots=True)
class DraftJob:
    """All that a drafter needs for one request: whatever else it keeps, it can rebuild from this."""

    request_id: str
    tokens: list[int]  # the prompt, then the reply as far as the host has it
    prediction: Sequence[int]  # what the client expects the reply to be
    scope: bytes  # nothing learned from a request may serve another scope
    sampler: Sampler
    speculation: Speculation
    shape: tuple[int, ...]  # the most children that a node may have, at each depth
    target: BlockTable | None = None  # the request's blocks in the target's cache, for a drafter in its process
    domain: str = SHARED
    wants_base: bool = False
    adapter: int = 0  # the target's LoRA adapter
    is_familiar: dict["Drafter", bool] = field(default_factory=dict)  # to each learned draft that has seen its prompt
    num_tokens_left: int = 0
    is_forgotten: bool = False  # its tenant was purged, so nothing of it may be kept after it ends
    index: int = 0  # in the step
    row: int = 0  # of the device's state
    # Bounds on how many tokens the device has of it. They differ while the step before is still running.
    min_length: int = 0
    max_length: int = 0
    # Whether the target's cache holds all but the last token, which it does not just after a preemption.
    target_is_current: bool = False

    @property
    def is_adaptive(self) -> bool:
        """Whether the controller decides how much of the shape is filled. If not, all of it is."""
        return self.speculation.shape is None


@dataclass(frozen=True, slots=True)
class DraftContext:
    """What a drafter is told of the step."""

    plan: DraftPlan | None = None  # for a drafter with a cost model
    offered: TreeBatch | None = None  # the trees that were drafted on the host before it, on the device
    pass_seconds: float = 0.0  # that the target's forward pass is expected to take


@dataclass(slots=True)
class DraftOutput:
    """A drafter fills in one of the first three. A request may be left out."""

    trees: dict[str, TokenTree] = field(default_factory=dict)  # by request id
    arrays: HostTrees | None = None
    batches: list[TreeBatch] = field(default_factory=list)  # on the device
    indices: list[int] = field(default_factory=list)  # of the requests that get a tree in `batches`
    passes: list[BatchShape] = field(default_factory=list)  # the forward passes that they took


class Drafter(ABC):
    """Proposes a tree of draft tokens for each request. A step calls these methods in the order listed here."""

    samples = False  # whether it can draw its tokens from a distribution, as the rejection rule needs
    uses_main_weights = False  # whether its tokens come from the main drafter's weights, under another name
    uses_offered = False  # whether it reads `DraftContext.offered`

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

    def prepare(self, jobs: Sequence[DraftJob]) -> list[int]:
        """Returns about how many tokens of each request it must first prefill. It runs no forward pass."""
        return [0] * len(jobs)

    def needs_tokens(self, jobs: Sequence[DraftJob]) -> bool:
        """Whether the step must first wait for the one before, so that the jobs have all of their tokens.

        If not, a tree from the host is matched on the device against the tokens that the host lacked.
        """
        return True

    @abstractmethod
    def submit(self, jobs: Sequence[DraftJob], context: DraftContext) -> None:
        """Starts drafting for the prepared jobs that the controller chose."""

    def collect(self) -> DraftOutput:
        return self._output

    def flush(self) -> None:
        """Called when every drafter has been asked, just before the target's forward pass."""
        return

    def keep_accepted(self, accepted: Accepted | None) -> Callable[[], None] | None:
        """Called once the target's pass is queued. What it returns is called when the host has that pass's tokens."""
        return None

    def release(self, request_id: str) -> None:
        """Drops its state for a request, which it may never have seen."""
        self._output.trees.pop(request_id, None)
        self._output.batches.clear()  # they may spell part of its reply, and their step is queued already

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
    def add_reply(self, scope: bytes, tokens: Sequence[int], num_prompt_tokens: int, created: float) -> None:
        """Takes a reply that another engine gave, at this Unix time."""

    @abstractmethod
    def expire(self, before: float) -> None: ...

    @abstractmethod
    def forget_all(self) -> None: ...


class UsesSpareTokens(Drafter):
    """A drafter that adds tokens to the target's forward pass in order to read the target's token after them."""

    @abstractmethod
    def spare_trees(self, num_spare: int) -> dict[str, TokenTree]:
        """Returns the nodes to add, by request id. `num_spare` more tokens would hardly slow the forward pass."""

    @abstractmethod
    def read_predictions(self, predictions: Mapping[str, Sequence[int | None]]) -> None:
        """Takes, by request id, the target's token after each of those nodes, or None where it had no room."""
