"""Lays matrices out in panels for the C kernels. A panel is the weights of `panel_width` output features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import channel_shuffle, pad

from outrider.kernels.cpu.layouts import Layout, find_layout
from outrider.kernels.cpu.memory import Arena, padded
from outrider.models.config import MoeSpec
from outrider.models.linear_weight import LinearWeight, feature_slices
from outrider.models.weight_format import WeightFormat
from outrider.models.weights import Expert, WeightPacker

_WEIGHTS_AT_ONCE = 1 << 22  # several huge pages, or the threads would all wait for the same page fault
_MIXTURE_FIELDS, _MATRIX_FIELDS = 4, 7  # of the records in csrc/moe.c and csrc/linear.h, each of 64 bits


@dataclass(frozen=True)
class PackedMatrix:
    layout: Layout
    panels: Tensor  # [panels, units, bytes]
    in_features: int
    out_features: int
    input_order: Tensor | None  # [depth], in int32
    bias: Tensor | None

    @property
    def depth(self) -> int:
        """The weights of one output feature, with their padding."""
        return self.panels.shape[1] * self.layout.unit_depth


@dataclass(frozen=True)
class PackedExperts:
    matrices: Sequence[PackedMatrix]  # each expert's gate, up and down projections in turn, each in its own layout
    mixture: Tensor  # room for their record in C, which moe.py writes


class NativePacker(WeightPacker):
    dtype = torch.bfloat16

    def __init__(self, panel_width: int, pause: Callable[[], None]) -> None:
        self._panel_width = panel_width
        self._pause = pause
        self._arena = Arena()

    def supports(self, weight_format: WeightFormat, group_size: int) -> bool:
        return find_layout(weight_format, group_size) is not None

    def pack_linear(self, parts: Sequence[LinearWeight]) -> PackedMatrix:
        first, width = parts[0], self._panel_width
        layout = find_layout(first.format, first.group_size)
        assert layout is not None
        out_features = sum(part.out_features for part in parts)
        padding = padded(out_features) - out_features
        biases = [part.bias.float() for part in parts if part.bias is not None]
        if any(part.out_features % 32 for part in parts[:-1]):  # a panel would span two parts
            parts = [LinearWeight.stack(parts)]
        num_units = -(-first.data.shape[1:].numel() // layout.unit_depth)
        panels = self._arena.zeros((padded(out_features) // width, num_units, width * layout.unit_bytes), torch.uint8)
        start = 0
        for part in parts:
            for features in feature_slices(part, self._pause, _WEIGHTS_AT_ONCE):
                piece = LinearWeight.stack([part.select_outputs(features)], (features.start - features.stop) % width)
                end = start + piece.out_features // width
                _interleave(layout.split(piece, num_units, layout.unit_depth), panels[start:end])
                start = end
        order = first.input_order
        if order is not None:
            order = self._keep(pad(order.int(), (0, num_units * layout.unit_depth - len(order)), value=-1))
        bias = self._keep(pad(torch.cat(biases), (0, padding))) if biases else None
        return PackedMatrix(layout, panels, first.in_features, out_features, order, bias)

    def pack_experts(self, experts: Iterable[Expert], spec: MoeSpec) -> PackedExperts:
        matrices: list[PackedMatrix] = []
        for expert in experts:
            gate, up, down = (self.pack_linear([weight]) for weight in expert)
            if expert.gate.can_stack(expert.up):  # with one order, the two share their staged input
                up = replace(up, input_order=gate.input_order)
            matrices += gate, up, down
            self._pause()
        return PackedExperts(
            matrices, self._arena.zeros((_MIXTURE_FIELDS + _MATRIX_FIELDS * len(matrices),), torch.int64)
        )

    def pack_embedding(self, table: LinearWeight) -> PackedMatrix:
        is_packed = self.supports(table.format, table.group_size) and table.input_order is None
        return self.pack_linear([table if is_packed else table.dequantize(self.dtype)])

    def tie_linear(self, embedding: PackedMatrix) -> PackedMatrix:
        return embedding

    def pack_floats(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def _keep(self, values: Tensor) -> Tensor:
        return self._arena.zeros(values.shape, values.dtype).copy_(values)


def _interleave(fields: Sequence[Tensor], panels: Tensor) -> None:
    """Writes each [out_features, units, values] field into the units, with the output features as the last axis."""
    width = len(fields[0]) // len(panels)
    places = torch.split(panels, [width * field.shape[2] * field.itemsize for field in fields], 2)
    for field, place in zip(fields, places, strict=True):
        # A channel shuffle of floats is a transpose that torch vectorises: it takes a third of a strided copy's time.
        floats = field.contiguous().view(torch.float32 if field.itemsize == 4 else torch.bfloat16)
        transposed = channel_shuffle(floats.view(len(panels), 1, 1, -1).permute(0, 3, 1, 2), width)
        place.view(floats.dtype).copy_(transposed.view(*panels.shape[:2], -1))
