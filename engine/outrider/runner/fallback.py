"""Loads a model that runs through transformers' modules, and compares it with its own attention before it serves."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.errors import StartupError, first_line
from outrider.kernels.backend import Backend, CompiledForward
from outrider.kernels.cuda.backend import TritonBackend
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import ModelConfig
from outrider.models.config_reader import read_trace
from outrider.models.decoder import NO_SKIPS
from outrider.models.fallback.decoder import FallbackDecoder
from outrider.models.fallback.modules import load_modules, measure_errors
from outrider.models.weight_format import WeightFormat
from outrider.models.weight_loader import WeightLoader
from outrider.models.weights import WeightPacker, WeightSource

_NUM_TOKENS = 15  # of the longer sequence, which fits a block
# Of the median token, since rounding sends a few to other experts. In 16 bits, only our cache is rounded.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.2, torch.bfloat16: 0.2}


def load_fallback(
    checkpoint: WeightSource,
    backend: Backend,
    packer: WeightPacker,
    quantization: WeightFormat | None,
    pause: Callable[[], None],
    on_progress: Callable[[float], None],
    *,
    is_serving: bool,
) -> FallbackDecoder:
    """`backend` must run eagerly. `is_serving` says that another version of the model runs meanwhile."""
    assert isinstance(checkpoint, Checkpoint)
    trace = read_trace(checkpoint.folder)

    def place(tensor: Tensor) -> Tensor:
        return packer.pack_floats(tensor) if tensor.is_floating_point() else tensor.to(backend.device, copy=True)

    # transformers makes this type torch's default while it builds a model, for every thread.
    stored_dtype = torch.float32 if is_serving or backend.dtype == torch.float32 else checkpoint.dtype
    model = load_modules(trace.hf_config, checkpoint.read_by_stored_name(), stored_dtype, checkpoint.name)
    dtype = backend.dtype if isinstance(backend, TritonBackend) else torch.float32
    create_loader = partial(WeightLoader, packer=packer, num_positions=0, quantization=quantization, pause=pause)
    decoder = FallbackDecoder(trace, model, create_loader, place, dtype, on_progress)
    if not is_serving and (fault := _find_fault(decoder, trace.config, backend)):
        raise StartupError(f"{checkpoint.name} is a {trace.config.model_type} model that cannot run here: {fault}")
    return decoder


def _find_fault(decoder: FallbackDecoder, config: ModelConfig, backend: Backend) -> str | None:
    """Runs a sequence in two chunks, the second beside another sequence."""
    tokens = [(11 + 37 * index) % config.vocab_size for index in range(min(_NUM_TOKENS, config.max_positions))]
    cut, ops, cache = len(tokens) // 3, backend.create_kernels(), backend.create_cache(config.kv_cache, 3)
    other = tokens[::-1][: cut + 1]
    paged = backend.compile(partial(decoder.forward, ops, cache, {}, NO_SKIPS), config.layers, cache)
    own = backend.compile(partial(decoder.forward_with_own_attention, ops, cache), config.layers, cache)

    def execute(forward: CompiledForward, *sequences: SequenceInput) -> Tensor:
        return torch.tensor(backend.to_host(forward(backend.upload_batch(ForwardBatch.of(sequences)))))

    beside, num_logits = SequenceInput(other, 0, [1], len(other)), len(tokens) - cut
    try:
        expected = torch.cat([execute(own, beside), execute(own, SequenceInput(tokens, 0, [0], num_logits))])
        execute(paged, SequenceInput(tokens[:cut], 0, [0], 0))
        actual = execute(paged, beside, SequenceInput(tokens[cut:], cut, [0], num_logits))
        error_size = float(measure_errors(actual, expected).median())
    except Exception as error:  # a model's code raises many kinds
        return f"{type(error).__name__}: {first_line(error):.200}"
    if not expected.isfinite().all():
        return "its logits are not finite; a weight is damaged, or its code reads one that the kernels have packed"
    if not error_size < _TOLERANCES[backend.dtype]:
        return f"on paged attention, its logits differ by {error_size:.0%} from those of its own attention"
    return None
