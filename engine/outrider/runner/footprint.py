"""The formats that a model's matrices will have on a back end, and the memory that they will take there."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from outrider.kernels.backend import Backend
from outrider.models.blocks.layer_inputs import LAYER_EMBEDDING_MODULE
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import EMBEDDING_MODULE, OUTPUT_MODULE
from outrider.models.quantizers import GROUP_SIZES, QUANTIZATIONS, choose_rounding, is_roundable
from outrider.models.weight_format import MatrixHeader, WeightFormat

_HOLD_NARROWER_TYPES = (WeightFormat.Q6_K, WeightFormat.Q8_0)


class _Loaded(NamedTuple):
    stored: MatrixHeader
    format: WeightFormat
    group_size: int


def count_weight_bytes(
    checkpoint: Checkpoint, backend: Backend, quantization: WeightFormat | None = None, *, is_learned: bool = False
) -> int:
    """The memory that one rank's share of the weights will take. A learned version is stored without quantization."""
    matrices = _plan_matrices(checkpoint, backend, quantization, is_learned=is_learned)
    total = sum(each.stored.num_weights * backend.bytes_per_weight(each.format, each.group_size) for each in matrices)
    return int(total) // checkpoint.shard.size


def describe_weights(checkpoint: Checkpoint, backend: Backend, quantization: WeightFormat | None = None) -> str:
    """Such as "Q4_K 77%, Q6_K 20%, IQ2_XS widened to bfloat16 3%", by the number of weights."""
    dtype, counts = str(backend.dtype).removeprefix("torch."), Counter[str]()
    for stored, weight_format, group_size in _plan_matrices(checkpoint, backend, quantization):
        if weight_format is WeightFormat.DENSE:
            name = f"{stored.quantized_as} widened to {dtype}" if stored.quantized_as else dtype
        elif (weight_format, group_size) == (stored.format, stored.group_size):
            is_wider = weight_format in _HOLD_NARROWER_TYPES and stored.quantized_as != weight_format
            name = f"{stored.quantized_as} widened to {weight_format}" if is_wider else str(stored.quantized_as)
        else:
            bits = "int8" if weight_format is QUANTIZATIONS["int8"] else "int4"
            name = f"{stored.quantized_as} rounded to {bits}" if stored.quantized_as else bits
        counts[name] += stored.num_weights
    shares = (f"{name} {max(0.01, count / counts.total()):.0%}" for name, count in counts.most_common())
    return ", ".join(shares if len(counts) > 1 else counts)


def _plan_matrices(
    checkpoint: Checkpoint, backend: Backend, quantization: WeightFormat | None, *, is_learned: bool = False
) -> Iterator[_Loaded]:
    """It makes the choices that `WeightLoader` will make."""

    def plan(stored: MatrixHeader, wanted: WeightFormat | None, *, is_output_layer: bool = False) -> _Loaded:
        is_quantized = stored.format is not WeightFormat.DENSE and not is_learned
        if is_quantized and backend.supports(stored.format, stored.group_size):
            return _Loaded(stored, stored.format, stored.group_size)
        if wanted is None:
            return _Loaded(stored, WeightFormat.DENSE, 0)
        rounding = choose_rounding(wanted, stored.in_features, is_output_layer=is_output_layer)
        return _Loaded(stored, rounding, GROUP_SIZES[rounding])

    for module, stored in checkpoint.matrices.items():
        if module != EMBEDDING_MODULE:
            yield plan(
                stored,
                quantization if module != LAYER_EMBEDDING_MODULE and is_roundable(module) else None,
                is_output_layer=module == OUTPUT_MODULE,
            )
            continue
        yield (embedding := plan(stored, None))
        output_layer = plan(stored, quantization, is_output_layer=True)
        if checkpoint.shares_embedding and (output_layer != embedding or checkpoint.shard.size > 1):
            yield output_layer
