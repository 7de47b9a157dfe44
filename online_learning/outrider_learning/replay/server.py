"""Puts together the engine of a replay: the real scheduler, controller and drafters, around a target's playback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from outrider.builder import EngineParts
from outrider.config import EngineConfig
from outrider.core.block_manager import BLOCK_SIZE, BlockManager, count_blocks
from outrider.engine import Engine
from outrider.kernels.backend import Backend
from outrider.models.config import ModelConfig
from outrider.models.weight_format import WeightFormat
from outrider.models.weights import Packed
from outrider.outputs import BASE_VERSION, EngineInfo
from outrider.runner.loader import TARGET, LoadedModels
from outrider.runner.memory import CacheSize
from outrider.runner.model_runner import LocalModelRunner
from outrider.runner.pools import size_lone_pools
from outrider.speculative.drafters.base import Drafter
from outrider.speculative.drafters.ngram import NgramDrafter
from outrider.speculative.drafters.spec import BuildContext, DrafterPlan
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.profiler import Profiler
from outrider.speculative.versions.store import DraftStore
from outrider.speculative.versions.weights import DraftWeights
from outrider.step.tables import TableWriter
from outrider_learning.costs import Costs
from outrider_learning.replay.playback import NoText, Playback, PlaybackRunner

LOOKUP = "lookup"
_CACHED_TOKENS = 4096  # beside the longest request, for the prefixes that requests share


@dataclass(frozen=True)
class ReplayedDrafter:
    """A drafter with weights, as it is before any learning."""

    name: str
    plan: DrafterPlan
    backend: Backend
    quantization: WeightFormat | None
    target: ModelConfig  # a draft model's own stands in for it, since only its width and end tokens are read
    target_embedding: Callable[[], Packed] | None = None  # for a head


class ReplayServer(NamedTuple):
    engine: Engine
    playback: Playback
    lookup: NgramDrafter


@dataclass(frozen=True)
class _KnownCost:
    """Stands in for the profiler."""

    cost: CostModel

    def profile(self, *arguments: Any, **options: Any) -> CostModel:
        return self.cost


@contextmanager
def open_server(
    drafter: ReplayedDrafter, costs: Costs, max_length: int, vocab_size: int, max_domains: int | None
) -> Iterator[ReplayServer]:
    """If `max_domains` is None, the drafter is left out, and `lookup` drafts alone."""
    backend, plan, name = drafter.backend, drafter.plan, None if max_domains is None else drafter.name
    size = CacheSize(count_blocks(max_length + _CACHED_TOKENS), max_length)
    playback, lookup = Playback(backend, costs, name, max_length, vocab_size), NgramDrafter()
    cache, layers = backend.create_cache([], size.num_blocks), plan.aux_layers if name else ()
    target = PlaybackRunner(
        playback, {layer: cache.allocate_hidden_states(drafter.target.hidden_size) for layer in layers}
    )
    blocks, writer = BlockManager(size.num_blocks), TableWriter(playback)

    drafters: dict[str, Drafter] = {LOOKUP: lookup}
    cost_models: dict[str, CostModel | None] = {LOOKUP: None}
    weights = {}
    if name:
        runners = {TARGET: cast(LocalModelRunner, target)} | {
            role: LocalModelRunner(
                model,
                backend,
                size.num_blocks,
                max_length,
                pools=size_lone_pools(backend, model.config.kv_cache, size.num_blocks, max_length),
                quantization=drafter.quantization,
            )
            for role, model in plan.models.items()
        }
        models = LoadedModels(runners, dict.fromkeys(runners, ""), size)
        profiler = cast(Profiler, _KnownCost(costs.model(name)))
        embedding = cast(Callable[[], Packed], drafter.target_embedding)
        built = plan.build(
            BuildContext(backend, models, drafter.quantization, profiler, playback, blocks, writer, embedding)
        )
        assert built.swappable is not None
        drafters[name], cost_models[name] = built.drafter, built.cost
        weights[name] = DraftWeights(name, built.swappable, max_domains or 0)

    sizes = max_length, vocab_size, size.num_blocks * BLOCK_SIZE, 0
    info = EngineInfo(backend.name, None, backend.device.type, "", *sizes, tuple(drafters), name and BASE_VERSION)
    parts = EngineParts(
        EngineConfig(learn=False),
        info,
        cast(Any, NoText()),
        frozenset(),
        target,
        playback,
        blocks,
        writer,
        max_length,
        drafters,
        Controller(costs.model(TARGET), cost_models, 1),
        DraftStore(weights, name, None),
    )
    engine = Engine.from_parts(parts)
    try:
        yield ReplayServer(engine, playback, lookup)
    finally:  # an engine has reference cycles, which would keep its weights in memory beside the next replay's
        drafters.clear()
        vars(engine).clear()
