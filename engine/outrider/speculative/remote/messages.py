"""What crosses between a target and its draft replica: a few numbers and arrays. Tokens cross once; logits never do.

A change to any record here needs a new PROTOCOL_VERSION.
"""

from typing import Any, NamedTuple, Protocol

from outrider.core.batch import Floats, Ints
from outrider.speculative.drafters.host_trees import HostTrees

PROTOCOL_VERSION = 3  # the first version sent pickles
MAX_UNANSWERED = 2  # calls of one target, which bounds the queues at both ends


class Handshake(NamedTuple):
    """Opens a connection."""

    replica: str
    version: str
    window: int
    processors: tuple[str, ...]  # its GPU or cores; pre-drafting needs a target that shares none of them
    # Its cost model.
    curve: tuple[float, ...]
    per_slot: float
    per_pair: float
    padded_sizes: tuple[int, ...]


class Swapped(NamedTuple):
    version: str


class NewRequest(NamedTuple):
    request_id: str
    scope: bytes
    is_forgotten: bool
    options: dict[str, Any]  # those of its SamplingParams that a draft samples by
    seed: int
    num_prompt_tokens: int
    end_tokens: tuple[int, ...]
    wants_base: bool


class Plan(NamedTuple):
    """The fields of a DraftPlan."""

    probabilities: Floats
    means: Floats
    level_sizes: tuple[int, ...]
    min_path_probability: float
    pass_prices: Floats | None
    node_prices: Floats | None


class Work(NamedTuple):
    """What to draft in a step. It is answered by `Drafted` if it has a plan, then by `PreDrafted` if any is ahead."""

    new: tuple[NewRequest, ...]
    request_ids: tuple[str, ...]  # first those to draft for while the target waits, one for each row of the plan
    counts: Ints  # for each request: how many tokens the draft has not been sent yet
    tokens: Ints  # those, end to end
    depths: Ints  # for each request: the most levels of its tree
    width: int  # the most children of an adaptive tree's node
    fixed_shapes: dict[int, tuple[int, ...]]  # by place in `request_ids`
    plan: Plan | None
    deadline: float  # seconds that the target will wait
    ahead: Ints  # the places of the requests to pre-draft for while the target verifies
    ahead_seconds: float  # that there are for it, once any first answer has left


class DraftCall(NamedTuple):
    step: int
    released: tuple[str, ...]
    forgotten: bytes | None = None  # the owner whose tenant has been purged
    work: Work | None = None


class Drafted(NamedTuple):
    step: int
    version: str
    num_computed: Ints  # for each request of the call: the tokens in the draft's KV cache
    trees: HostTrees | None  # their indices are places in the call
    passes: Ints  # [passes, BatchShape]
    seconds: float  # from the call's arrival


class PreDrafted(NamedTuple):
    step: int
    version: str
    num_computed: Ints
    trees: HostTrees | None


Message = Handshake | Swapped | DraftCall | Drafted | PreDrafted


class Channel(Protocol):
    """The target's connection. Both calls raise OSError once it is broken; the draft then forgets its requests."""

    def send(self, message: bytes, timeout: float) -> None: ...

    def receive(self, timeout: float) -> bytes | None:
        """None if no whole message came in time."""

    def close(self) -> None: ...
