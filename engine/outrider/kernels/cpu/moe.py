"""Records the call of csrc/moe.c."""

from torch import Tensor

from outrider.kernels.cpu.library import Library
from outrider.kernels.cpu.memory import padded
from outrider.kernels.cpu.packing import PackedExperts
from outrider.kernels.cpu.recording import Buffer
from outrider.models.config import MoeSpec
from outrider.models.ops import MoeLayer

_CHUNK_DEPTH, _WAVE_PAIRS = 256, 512  # as in csrc/layout.h and csrc/moe.c
_WORDS_OF_A_PAIR = 5  # its Choice and its Pair


def record_moe(x: Buffer, router_logits: Buffer, layer: MoeLayer) -> Buffer:
    experts: PackedExperts = layer.experts
    recording, spec = x.recording, layer.spec
    # These widths are in floats, for each row of the recording.
    staged_width = padded(max(matrix.depth for matrix in experts.matrices), _CHUNK_DEPTH)
    outputs = sum(padded(matrix.out_features) for matrix in experts.matrices[:3])
    starts = spec.num_experts // _WAVE_PAIRS + 2  # with room to align every array
    scratch = recording.allocate(3 * staged_width + outputs + _WORDS_OF_A_PAIR * spec.top_k + starts)
    assert len(scratch.tensor) >= _WAVE_PAIRS
    return recording.record(
        "moe",
        x,
        recording.allocate(x.width, x.logit_rows_only),
        other=router_logits.tensor,
        other_width=router_logits.width,
        bias=layer.scales,
        staging=scratch.tensor,
        details=_write_mixture(experts, spec, 4 * staged_width, recording.library),
        **layer.activation._asdict(),
    )


def _write_mixture(experts: PackedExperts, spec: MoeSpec, staged_bytes: int, library: Library) -> Tensor:
    """Every recording writes the same values, so one that is being replayed is not disturbed."""
    names = {matrix.layout.name for matrix in experts.matrices}
    layouts = {name: library.address(f"layout_{name}") or 0 for name in names}
    fields = [spec.num_experts, spec.top_k, int(spec.renormalizes), staged_bytes]
    for matrix in experts.matrices:
        bias, order = (0 if each is None else each.data_ptr() for each in (matrix.bias, matrix.input_order))
        fields += matrix.panels.data_ptr(), bias, layouts[matrix.layout.name], order
        fields += matrix.depth, matrix.in_features, matrix.out_features
    experts.mixture.numpy()[:] = fields
    return experts.mixture
