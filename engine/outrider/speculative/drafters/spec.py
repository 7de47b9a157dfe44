"""How a drafter tells the engine's builder what it is. A module in this folder lists its specs in `DRAFTERS`.

A drafter is built in two steps, because the KV caches are sized between them: `plan` opens its files and says what
memory it needs, and the plan's `build` creates it once the models are loaded.

The gateway and the launcher read the specs too, so a drafter's module imports torch only inside those two functions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.config import EngineConfig
from outrider.core.block_manager import BlockManager
from outrider.models.config import CacheSpec, ModelConfig
from outrider.speculative.drafters.base import Drafter
from outrider.speculative.drafters.trained import Swappable
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.profiler import Profiler
from outrider.step.kernels import StepKernels
from outrider.step.tables import TableWriter

if TYPE_CHECKING:
    from outrider.kernels.backend import Backend
    from outrider.models.checkpoint import Checkpoint
    from outrider.models.weight_format import WeightFormat
    from outrider.models.weights import Packed
    from outrider.runner.loader import LoadedModels
    from outrider.speculative.heads.config import HeadConfig
    from outrider.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PlanContext:
    spec: "DrafterSpec"
    folder: Path | None  # None for a drafter that was asked for by name
    target: "Checkpoint"
    tokenizer: "Tokenizer"
    config: EngineConfig


@dataclass(frozen=True)
class BuildContext:
    backend: "Backend"
    models: "LoadedModels"
    quantization: "WeightFormat | None"  # for the drafter's own weights
    profiler: Profiler
    kernels: StepKernels
    target_blocks: BlockManager
    target_writer: TableWriter
    target_embedding: "Callable[[], Packed]"  # all of it, even under tensor parallelism


@dataclass(frozen=True)
class BuiltDrafter:
    drafter: Drafter
    cost: CostModel | None = None  # None if drafting runs on the host, and takes little time
    swappable: Swappable | None = None


@dataclass(frozen=True)
class DrafterPlan:
    build: Callable[[BuildContext], BuiltDrafter]
    models: "Mapping[str, Checkpoint]" = field(default_factory=dict)  # whole models to load beside the target, by role
    # What `build` will allocate by itself.
    num_parameters: int = 0
    num_versions: int = 1  # of those parameters, that may be loaded at once
    num_shared_parameters: int = 0  # beside those, which all versions share
    kv_cache: Sequence[CacheSpec] = ()
    hidden_state_width: int = 0
    aux_layers: Sequence[int] = ()  # the target's layers whose inputs it reads
    num_graphed: int = 0  # its versions with CUDA graphs at once, beside those of `models`


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    name: str  # as requests, statistics and `--draft` spell it
    order: int  # drafters are asked in this order, cheapest first; the last one with weights is the main drafter
    plan: Callable[[PlanContext], DrafterPlan]
    is_always_on: bool = False
    # For a drafter with weights: whether a folder's config.json is one of its own. The first match in `order` wins.
    matches: Callable[[Mapping[str, Any]], bool] | None = None
    # For a head on the target's hidden states: its architecture when it is trained from nothing for this target.
    design_head: "Callable[[ModelConfig], HeadConfig] | None" = None


def without_weights(create: Callable[[], Drafter]) -> Callable[[PlanContext], DrafterPlan]:
    """The `plan` of a drafter that needs no memory on the device and costs no time."""
    return lambda context: DrafterPlan(lambda context: BuiltDrafter(create()))
