"""Puts models on a device, beside KV caches that fill what they leave."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from outrider.batch import Segment
from outrider.cache.blocks import BLOCK_SLOTS
from outrider.cache.sizing import size_cache
from outrider.drafters.model import ModelDrafter
from outrider.drafters.window import choose_window
from outrider.errors import StartupError
from outrider.executor import LocalExecutor
from outrider.goodput.cost import PassCost
from outrider.goodput.profile import cached_curve, initial_cost, measure_curve
from outrider.kernels.backend import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.parallel import ParallelExecutor, Ranks
from outrider.params import SamplingParams
from outrider.resources import available_cores
from outrider.sampling import Reading, Sampler
from outrider.swapping import DraftSlot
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
    ) -> None:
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
        self.bytes_per_token = sum(map(backend.cache_bytes_per_token, configs))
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
        weight_bytes = sum(
            backend.weight_bytes(model, may_approximate=self._may_approximate[role])
            for role, model in checkpoints.items()
        )
        free_bytes = backend.free_memory() // (1 if on_gpu else num_ranks)
        self.size = size(free_bytes=free_bytes, weight_bytes=weight_bytes)  # before any weight is read

        num_blocks = 1 if on_gpu else self.size.num_blocks
        num_positions = (max_model_len or configs[0].max_positions) if on_gpu else self.size.max_model_len
        self.executors: dict[str, LocalExecutor] = {}
        for role, model in checkpoints.items():
            sizes = num_blocks, num_positions, partial(on_progress, role)
            if ranks and role == "target":
                self.executors[role] = ParallelExecutor(ranks, model, backend, *sizes)
            else:
                kernels = backend.create_kernels(model.config, may_approximate=self._may_approximate[role])
                self.executors[role] = LocalExecutor(model, kernels, *sizes)
        if on_gpu:
            passes = [partial(executor.execute, largest_pass(num_positions)) for executor in self.executors.values()]
            working_bytes = max(map(backend.measure_memory, passes))
            if "draft" in checkpoints:  # its successor is loaded beside it
                working_bytes += backend.weight_bytes(checkpoints["draft"], may_approximate=False)
            self.size = size(free_bytes=backend.free_memory(), weight_bytes=0, working_bytes=working_bytes)
            for executor in self.executors.values():
                executor.allocate_cache(self.size.num_blocks)
                executor.execute([Segment([0], 0, [0], 1)])  # captures the graphs

    def profile(self, role: str) -> PassCost:
        model = self._checkpoints[role]
        identity = f"{self.backend.describe()} {model.config} {model.shard} int8={self._may_approximate[role]}"
        curve = cached_curve(
            self._state_dir, identity, partial(measure_curve, self.executors[role], self.size.max_model_len)
        )
        return initial_cost(curve, model.config, model.num_parameters, may_hop=role == "draft")

    def create_drafter(self, target_vocab_size: int) -> tuple[ModelDrafter, PassCost, DraftSlot]:
        config, executor = self._checkpoints["draft"].config, self.executors["draft"]
        cost = self.profile("draft")
        cost.window = window = choose_window(cost, min(config.max_positions, self.size.max_model_len))
        drafter = ModelDrafter(executor, self.size.num_blocks, window, config.vocab_size, target_vocab_size)
        return drafter, cost, DraftSlot(drafter, executor, config)


def largest_pass(num_positions: int) -> list[Segment]:
    """With the sampling options that take most memory. It scribbles on block 0."""
    size = min(BLOCK_SLOTS, num_positions)
    reading = Reading(Sampler(SamplingParams(top_p=0.5), 0, 0, frozenset()), [], TokenTree(), [ROOT] * size)
    return [Segment([0] * size, 0, [0], size * (row < _MOST_LOGITS), (), reading) for row in range(0, _MOST_ROWS, size)]
