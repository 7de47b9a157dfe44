"""Loads the models that share a device, and gives them KV caches that fill the memory that they leave."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from outrider.config import EngineConfig
from outrider.core.batch import SequenceInput
from outrider.core.block_manager import BLOCK_SIZE
from outrider.errors import StartupError
from outrider.kernels.backend import Backend
from outrider.kernels.cpu.backend import NativeBackend
from outrider.models.checkpoint import Checkpoint
from outrider.models.lora.adapter import Adapter, count_adapter_bytes
from outrider.models.quantizers import GROUP_SIZES, QUANTIZATIONS
from outrider.models.weight_format import WeightFormat
from outrider.runner.batch_limits import BATCH_LIMITS, BatchLimits
from outrider.runner.footprint import count_weight_bytes, describe_weights
from outrider.runner.memory import CacheSize, count_withheld_bytes, size_cache
from outrider.runner.model_runner import LocalModelRunner
from outrider.runner.pools import find_pool_cost
from outrider.runner.tensor_parallel import Ranks, TensorParallelRunner

TARGET = "target"  # the role of the model that answers. A model in any other role is a draft.
_GPU_LIMITS = BATCH_LIMITS["cuda"]
# A GPU's largest pass at those limits: its prompt tokens with the draft tokens beside them, and how many are sampled.
_MOST_TOKENS, _MOST_LOGITS = 3584, 1536


@dataclass(frozen=True)
class Reservation:
    """What to provide for the drafters and the requests' rows, which are allocated after the caches are sized."""

    aux_layers: Sequence[int] = ()  # the target's layers whose inputs they read
    bytes_per_token: int = 0  # of their own caches
    weight_bytes: int = 0
    version_bytes: int = 0  # of the further versions of those weights, and of the domains' drafts
    num_graphed: int = 0  # how many of their versions may have CUDA graphs at once
    request_bytes: Callable[[int], int] = lambda max_model_len: 0  # on a GPU, for all running requests
    limits: BatchLimits = _GPU_LIMITS  # they decide a GPU's largest pass


@dataclass(frozen=True)
class LoadedModels:
    runners: Mapping[str, LocalModelRunner]  # by role; every cache has the same number of blocks
    weights: Mapping[str, str]  # by role, the formats that they have in memory
    size: CacheSize


def choose_quantization(config: EngineConfig, backend: Backend, *, is_draft: bool) -> WeightFormat | None:
    """The format that a model's dense matrices are rounded to as they load."""
    option = "draft_precision" if is_draft else "quantize"
    if (value := getattr(config, option)) == "auto":  # a gain on a GPU has not been measured
        return WeightFormat.INT8 if isinstance(backend, NativeBackend) else None
    if (wanted := QUANTIZATIONS.get(value)) and not backend.supports(wanted, GROUP_SIZES[wanted]):
        raise StartupError(f"{option} {value} needs the native CPU kernels or a GPU's, but {backend.fallback_reason}")
    return wanted


def load_models(
    checkpoints: Mapping[str, Checkpoint],
    backend: Backend,
    config: EngineConfig,
    reserved: Reservation,
    on_progress: Callable[[str, float], None] | None = None,
    ranks: Ranks | None = None,
    adapters: Sequence[Adapter] = (),
) -> LoadedModels:
    """`checkpoints` go by role, and the first sets the context length. If they cannot fit, no weight is read."""
    formats = {role: choose_quantization(config, backend, is_draft=role != TARGET) for role in checkpoints}
    models = [checkpoint.shard.narrow(checkpoint.config) for checkpoint in checkpoints.values()]
    backend.check(models)

    on_gpu = backend.device.type == "cuda"
    aux_bytes = 2 * len(reserved.aux_layers) * models[0].hidden_size  # in bfloat16
    cache_bytes = sum(backend.cache_bytes_per_token(model.kv_cache) for model in models)
    context = config.max_model_len or models[0].max_positions
    pool_costs = {
        role: cost
        for role, model in zip(checkpoints, models, strict=True)
        if (cost := find_pool_cost(backend, model.kv_cache, context))
    }
    cache_bytes -= sum(cost.page_bytes for cost in pool_costs.values()) // BLOCK_SIZE
    bytes_per_token = cache_bytes + aux_bytes + reserved.bytes_per_token
    free_bytes = backend.free_memory() // (ranks.size if ranks and not on_gpu else 1)
    withheld_bytes = None
    if on_gpu and (utilization := config.gpu_memory_utilization):
        withheld_bytes = count_withheld_bytes(free_bytes, torch.cuda.mem_get_info(backend.device)[1], utilization)
    fit_cache = partial(
        size_cache,
        bytes_per_token=bytes_per_token,
        max_positions=models[0].max_positions,
        on_gpu=on_gpu,
        owns_gpu=config.owns_gpu,
        kv_cache_gb=config.kv_cache_gb,
        max_model_len=config.max_model_len,
        max_requests=reserved.limits.requests,
        withheld_bytes=withheld_bytes,
        pool_costs=pool_costs,
        chunk_tokens=reserved.limits.tokens,
    )
    weight_bytes = {role: count_weight_bytes(each, backend, formats[role]) for role, each in checkpoints.items()}
    weight_bytes["adapters"] = count_adapter_bytes(adapters, backend.dtype)
    size = fit_cache(free_bytes=free_bytes, weight_bytes=sum(weight_bytes.values()) + reserved.weight_bytes)

    # A GPU starts with one block. Its cache is sized again below, once a forward pass has shown how much that needs.
    num_blocks = 1 if on_gpu else size.num_blocks
    num_positions = context if on_gpu else size.max_model_len
    runners: dict[str, LocalModelRunner] = {}
    for role, checkpoint in checkpoints.items():
        create = partial(TensorParallelRunner, ranks) if ranks and role == TARGET else LocalModelRunner
        runners[role] = create(
            checkpoint,
            backend,
            num_blocks,
            num_positions,
            pools=None if on_gpu else size.pools.get(role),
            quantization=formats[role],
            aux_layers=reserved.aux_layers if role == TARGET else (),
            adapters=adapters if role == TARGET else (),
            on_progress=partial(on_progress, role) if on_progress else lambda fraction: None,
        )
    if on_gpu:
        largest = largest_pass(num_positions, reserved.limits)
        passes = [partial(runner.execute, largest, 1) for runner in runners.values()]
        working_bytes = max(map(backend.measure_memory, passes))
        for role in checkpoints.keys() - {TARGET}:
            # A learned version serves beside the base while the next one loads. A CPU's cache leaves room enough.
            working_bytes += 2 * count_weight_bytes(checkpoints[role], backend, formats[role], is_learned=config.learn)
        # The graphs of these runners already hold their memory. No drafter's take more than the first model's.
        working_bytes += reserved.num_graphed * next(iter(runners.values())).graph_bytes
        later_bytes = reserved.weight_bytes + reserved.version_bytes
        fit_cache = partial(fit_cache, free_bytes=backend.free_memory(), weight_bytes=later_bytes)
        # The rows depend on the context length, which making room for them can only shorten.
        working_bytes += reserved.request_bytes(fit_cache(working_bytes=working_bytes).max_model_len)
        size = fit_cache(working_bytes=working_bytes)
        for role, runner in runners.items():
            runner.resize_cache(size.num_blocks, size.pools.get(role))
    weights = {role: describe_weights(each, backend, formats[role]) for role, each in checkpoints.items()}
    return LoadedModels(runners, weights, size)


def largest_pass(num_positions: int, limits: BatchLimits = _GPU_LIMITS) -> list[SequenceInput]:
    """It overwrites block 0."""
    size = min(BLOCK_SIZE, num_positions)
    num_tokens = _MOST_TOKENS + limits.tokens - _GPU_LIMITS.tokens
    num_logits = _MOST_LOGITS + limits.requests - _GPU_LIMITS.requests
    return [SequenceInput([0] * size, 0, [0], size * (start < num_logits)) for start in range(0, num_tokens, size)]
