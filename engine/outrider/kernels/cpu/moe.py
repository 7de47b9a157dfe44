"""A layer's experts as csrc/moe.c takes them, and the recording of its call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from outrider.kernels.cpu.library import Library
from outrider.kernels.cpu.memory import Arena, padded
from outrider.kernels.cpu.recording import Buffer
from outrider.models.config import MoeSpec
from outrider.models.ops import MoeLayer

if TYPE_CHECKING:
    from outrider.kernels.cpu.packing import PackedMatrix

_CHUNK_DEPTH, _WAVE_PAIRS = 256, 512  # as in csrc/layout.h and csrc/moe.c
_WORDS_OF_A_PAIR = 5  # its Choice and its Pair
_MIXTURE_FIELDS, _MATRIX_FIELDS = 4, 7  # each of 64 bits


class PackedExperts:
    def __init__(self, matrices: Sequence["PackedMatrix"], spec: MoeSpec, arena: Arena) -> None:
        """Takes each expert's gate, up and down projections in turn. Each may have a layout of its own."""
        self._matrices = matrices
        self._spec = spec
        self._staged_width = padded(max(matrix.depth for matrix in matrices), _CHUNK_DEPTH)
        self._mixture = arena.zeros((_MIXTURE_FIELDS + _MATRIX_FIELDS * len(matrices),), torch.int64)

    @property
    def scratch_width(self) -> int:
        """In floats for each row of a recording."""
        outputs = sum(padded(matrix.out_features) for matrix in self._matrices[:3])
        starts = self._spec.num_experts // _WAVE_PAIRS + 2  # with room to align every array
        return 3 * self._staged_width + outputs + _WORDS_OF_A_PAIR * self._spec.top_k + starts

    def describe(self, library: Library) -> Tensor:
        """Returns its `Mixture`, which lasts as long as the weights do."""
        spec = self._spec
        layouts = {name: library.address(f"layout_{name}") or 0 for name in {m.layout.name for m in self._matrices}}
        fields = [spec.num_experts, spec.top_k, int(spec.renormalizes), 4 * self._staged_width]
        for matrix in self._matrices:
            bias, order = (0 if each is None else each.data_ptr() for each in (matrix.bias, matrix.input_order))
            fields += matrix.panels.data_ptr(), bias, layouts[matrix.layout.name], order
            fields += matrix.depth, matrix.in_features, matrix.out_features
        self._mixture.numpy()[:] = fields
        return self._mixture


def record_moe(x: Buffer, router_logits: Buffer, layer: MoeLayer) -> Buffer:
    recording = x.recording
    scratch = recording.allocate(layer.experts.scratch_width)
    assert len(scratch.tensor) >= _WAVE_PAIRS
    return recording.record(
        "moe",
        x,
        recording.allocate(x.width, x.logit_rows_only),
        other=router_logits.tensor,
        other_width=router_logits.width,
        bias=layer.scales,
        staging=scratch.tensor,
        details=layer.experts.describe(recording.library),
        **layer.activation._asdict(),
    )
