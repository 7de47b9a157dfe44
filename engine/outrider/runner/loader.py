"""Puts models on a device, beside KV caches that fill what they leave."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path

import torch

from outrider.core.batch import SequenceInput
from outrider.core.block_manager import BLOCK_SIZE, BlockManager
from outrider.errors import StartupError
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import ModelConfig
from outrider.models.ops import Weights
from outrider.names import MODEL, SELF
from outrider.params import SamplingParams
from outrider.resources import available_cores
from outrider.runner.memory import size_cache
from outrider.runner.model_runner import LocalModelRunner, ModelRunner
from outrider.runner.tensor_parallel import Ranks, TensorParallelRunner
from outrider.sampling.sampler import Sampler, SamplingMetadata
from outrider.speculative.drafters.context_window import choose_window
from outrider.speculative.drafters.draft_model import ModelDrafter
from outrider.speculative.drafters.eagle import EagleDrafter
from outrider.speculative.drafters.layer_skip import LayerSkipDrafter
from outrider.speculative.drafters.medusa import MedusaDrafter
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.heads.checkpoint import HeadCheckpoint, HeadWeights
from outrider.speculative.heads.loading import open_head_successor, runner_type
from outrider.speculative.profiler import cached_curve, initial_cost, measure_curve, time_pass
from outrider.speculative.versions.weights import DraftWeights, open_successor
from outrider.tree import ROOT, TokenTree

# A GPU's largest pass: its prompt tokens and the guesses beside them, and how many of those rows are sampled.
_MOST_ROWS, _MOST_LOGITS = 3584, 1536


class Loader:
    """Loads models that share a device, each with a KV cache of the same number of blocks. They go by role."""

    def __init__(
        self,
        checkpoints: Mapping[str, Checkpoint],
        target_dtype: torch.dtype,
        *,
        device: str,
        dtype: str,
        kv_cache_gb: float | None,
        max_model_len: int | None = None,
        draft_precision: str,
        quantize: str = "none",
        threads: int | None,
        state_dir: Path | None,
        on_progress: Callable[[str, float], None],
        ranks: Ranks | None = None,
        owns_gpu: bool = False,
        heads: Collection[HeadWeights] = (),
        domain_bytes: int = 0,
    ) -> None:
        """Room is left for `heads` and for the domains' drafts, and the target keeps what the heads read."""
        if draft_precision not in ("auto", "exact"):
            raise StartupError(f"draft_precision must be auto or exact, not {draft_precision!r}")
        if threads is not None and threads < 1:
            raise StartupError(f"threads must be at least 1, not {threads}")
        if quantize not in ("none", "int8"):
            raise StartupError(f"quantize must be none or int8, not {quantize!r}")
        self._checkpoints = checkpoints
        self._may_approximate = {"target": quantize == "int8", "draft": draft_precision == "auto"}
        self._state_dir = state_dir
        num_ranks = ranks.size if ranks else 1
        configs = [model.shard.narrow(model.config) for model in checkpoints.values()]
        threads = threads or max(1, available_cores() // num_ranks)
        self.backend = backend = choose_backend(device, dtype, target_dtype, threads, num_ranks).checked(configs)
        if quantize != "none" and backend.library is None:
            reason = backend.fallback_reason or "this is a GPU"
            raise StartupError(f"quantize {quantize} needs the native CPU kernels, but {reason}")
        taps = {"target": sorted({layer for weights in heads for layer in weights.head.taps}), "draft": []}
        layers = [weights.config for weights in heads if not weights.head.num_parallel]
        table_widths = len(taps["target"]) * configs[0].hidden_size + sum(layer.hidden_size for layer in layers)
        self.bytes_per_token = sum(map(backend.cache_bytes_per_token, configs + layers)) + 2 * table_widths
        head_bytes = backend.dtype.itemsize * sum(weights.num_parameters for weights in heads)
        on_gpu = backend.device.type == "cuda"
        size = partial(
            size_cache,
            bytes_per_token=self.bytes_per_token,
            max_positions=configs[0].max_positions,
            on_gpu=on_gpu,
            owns_gpu=owns_gpu,
            kv_cache_gb=kv_cache_gb,
            max_model_len=max_model_len,
        )
        weight_bytes = head_bytes + sum(
            backend.weight_bytes(model, may_approximate=self._may_approximate[role])
            for role, model in checkpoints.items()
        )
        free_bytes = backend.free_memory() // (1 if on_gpu else num_ranks)
        self.size = size(free_bytes=free_bytes, weight_bytes=weight_bytes)  # before any weight is read

        num_blocks = 1 if on_gpu else self.size.num_blocks
        num_positions = (max_model_len or configs[0].max_positions) if on_gpu else self.size.max_model_len
        self.runners: dict[str, LocalModelRunner] = {}
        for role, model in checkpoints.items():
            sizes = num_blocks, num_positions, partial(on_progress, role), taps[role]
            if ranks and role == "target":
                self.runners[role] = TensorParallelRunner(ranks, model, backend, *sizes)
            else:
                kernels = backend.create_kernels(model.config, may_approximate=self._may_approximate[role])
                self.runners[role] = LocalModelRunner(model, kernels, *sizes)
        if on_gpu:
            passes = [partial(runner.execute, largest_pass(num_positions)) for runner in self.runners.values()]
            working_bytes = max(map(backend.measure_memory, passes))
            if "draft" in checkpoints:  # its successor is loaded beside it
                working_bytes += backend.weight_bytes(checkpoints["draft"], may_approximate=False)
            later_bytes = 2 * head_bytes + domain_bytes  # a CPU's cache leaves room enough for those
            self.size = size(free_bytes=backend.free_memory(), weight_bytes=later_bytes, working_bytes=working_bytes)
            for runner in self.runners.values():
                runner.allocate_cache(self.size.num_blocks)
                runner.execute([SequenceInput([0], 0, [0], 1)])  # captures the graphs

    def profile(self, role: str) -> CostModel:
        model = self._checkpoints[role]
        identity = f"{model.shard} int8={self._may_approximate[role]}"
        return self._profile(self.runners[role], model.config, model.num_parameters, identity, role == "draft")

    def create_model_drafter(self, target_vocab_size: int) -> tuple[ModelDrafter, CostModel, DraftWeights]:
        config, runner = self._checkpoints["draft"].config, self.runners["draft"]
        cost = self.profile("draft")
        blocks, window = BlockManager(self.size.num_blocks), self._limit_window(cost, config)
        drafter = ModelDrafter(runner, blocks, window, config.vocab_size, target_vocab_size)
        return drafter, cost, DraftWeights(MODEL, drafter, runner, partial(open_successor, config=config))

    def create_head_drafter(self, name: str, weights: HeadWeights) -> tuple[TrainedDrafter, CostModel, DraftWeights]:
        config, may_approximate = weights.config, self._may_approximate["draft"]
        kernels = self.backend.create_kernels(config, may_approximate=may_approximate)
        features, num_blocks = self.runners["target"].features, self.size.num_blocks
        runner = runner_type(weights.head)(weights, kernels, num_blocks, features, self._whole_embedding)
        identity = f"{name} {weights.head.draft_vocab_size} int8={may_approximate}"
        cost = self._profile(runner, config, weights.num_parameters, identity, True)
        serving = runner if isinstance(weights, HeadCheckpoint) else None
        drafter: TrainedDrafter
        if weights.head.num_parallel:
            cost.window, cost.parallel_levels, drafter = 1, weights.head.num_parallel, MedusaDrafter(serving)
        else:
            window = self._limit_window(cost, config)
            drafter = EagleDrafter(serving, BlockManager(num_blocks), window, config.vocab_size, config.vocab_size)
        open_weights = partial(open_head_successor, head=weights.head, target=self._checkpoints["target"].config)
        return drafter, cost, DraftWeights(name, drafter, runner, open_weights)

    def create_self_drafter(self, blocks: BlockManager, *, learns: bool) -> tuple[LayerSkipDrafter, CostModel]:
        model = self._checkpoints["target"]
        drafter = LayerSkipDrafter(self.runners["target"], blocks, model.config, self.size.max_model_len, learns=learns)
        identity = f"{SELF} int8={self._may_approximate['target']}"
        return drafter, self._profile(drafter.runner, model.config, model.num_parameters, identity, True)

    @cached_property
    def _whole_embedding(self) -> Weights:
        model = self._checkpoints["target"]
        if model.shard.size == 1:
            return self.runners["target"].embedding
        return self.backend.create_kernels(model.config).prepare_embedding(model.read_embedding())

    def _profile(
        self, runner: ModelRunner, config: ModelConfig, num_parameters: int, identity: str, is_drafter: bool
    ) -> CostModel:
        sizes = runner, min(config.max_positions, self.size.max_model_len)
        measure, probe = partial(measure_curve, *sizes), partial(time_pass, *sizes)
        curve = cached_curve(self._state_dir, f"{self.backend.describe()} {config} {identity}", measure, probe)
        return initial_cost(curve, config, num_parameters, may_hop=is_drafter)

    def _limit_window(self, cost: CostModel, config: ModelConfig) -> int:
        cost.window = window = choose_window(cost, min(config.max_positions, self.size.max_model_len))
        return window


def largest_pass(num_positions: int) -> list[SequenceInput]:
    """With the sampling options that take most memory. It scribbles on block 0."""
    size = min(BLOCK_SIZE, num_positions)
    sampling = SamplingMetadata(Sampler(SamplingParams(top_p=0.5), 0, 0, frozenset()), [], TokenTree(), [ROOT] * size)
    return [
        SequenceInput([0] * size, 0, [0], size * (row < _MOST_LOGITS), (), sampling)
        for row in range(0, _MOST_ROWS, size)
    ]
