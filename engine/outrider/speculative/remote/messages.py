"""What crosses between a target and its draft replica. Tokens cross once; probabilities never do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from outrider.speculative.drafters.base import DraftJob, DraftOutput
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.pacing import Pacing
from outrider.speculative.remote.predraft import Continuations


@dataclass(frozen=True)
class Handshake:
    """Opens a connection."""

    replica: str
    version: str
    window: int
    processors: frozenset[str]  # its GPU or cores; pre-drafting needs a target that shares none of them
    cost: CostModel


@dataclass(frozen=True)
class Swapped:
    version: str


@dataclass(frozen=True, slots=True)
class Update:
    """A request that the draft already has."""

    request_id: str
    new_tokens: Sequence[int]
    shape: tuple[int, ...]


@dataclass
class DraftCall:
    """The target's message for one step. It is answered by `Drafted` if it has `now`, then `PreDrafted` if `ahead`."""

    step: int
    released: list[str]
    new: list[DraftJob] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    now: list[str] = field(default_factory=list)  # ids of the requests to draft for while the target waits
    ahead: list[str] = field(default_factory=list)  # and of those to pre-draft for while it verifies
    pacing: Pacing | None = None
    deadline: float = 0.0  # seconds that the target will wait
    round_trip: float = 0.0  # seconds that a call and its answer spend on the way
    forgotten: bytes | None = None  # the owner whose tenant has been purged


@dataclass(frozen=True)
class Answer:
    step: int
    version: str
    num_computed: dict[str, int]  # by request id: the tokens in the draft's KV cache


@dataclass(frozen=True)
class Drafted(Answer):
    output: DraftOutput
    seconds: float  # from the call's arrival
    committed_seconds: float  # the step budget's, with the draft passes that the replica decided on


@dataclass(frozen=True)
class PreDrafted(Answer):
    continuations: dict[str, Continuations]


Message = Swapped | Drafted | PreDrafted


class Channel(Protocol):
    """The target's connection. Both calls raise OSError once it is broken; the draft then forgets its requests."""

    def send(self, call: DraftCall, timeout: float) -> None: ...

    def receive(self, timeout: float) -> Message | None:
        """None if no whole message came in time."""

    def close(self) -> None: ...
