"""Lays matrices out in panels for the C kernels, and holds the table of formats that they multiply by.

A panel is the weights of `panel_width` output features, in the order that csrc/tiles.h reads them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.kernels.cpu.memory import Arena, padded
from outrider.models.linear_weight import LinearWeight, feature_slices
from outrider.models.weight_format import WeightFormat
from outrider.models.weights import WeightPacker

INT8_GROUP_SIZE = 64


@dataclass(frozen=True)
class PackedMatrix:
    kernel: str  # the C function that multiplies by it
    panels: Tensor  # [panels, words of 32 bits]
    out_features: int
    bias: Tensor | None


class NativeFormat(NamedTuple):
    kernel: str
    bytes_per_weight: float
    in_features_multiple: int
    pack: Callable[[LinearWeight, slice, Tensor], None]  # writes these output features into these panels


def _pack_bf16(weight: LinearWeight, features: slice, panels: Tensor) -> None:
    data = weight.data[features].bfloat16()
    if padding := -weight.in_features % 32:
        data = pad(data, (0, padding))
    pairs = data.view(torch.int32).view(len(panels), -1, data.shape[1] // 2)  # [panels, panel_width, pairs]
    panels.view(len(panels), -1, pairs.shape[1]).copy_(pairs.transpose(1, 2))


def _pack_int8(weight: LinearWeight, features: slice, panels: Tensor) -> None:
    assert weight.scales is not None
    unsigned = weight.data[features]  # adds 128: the dot product takes one side unsigned
    num_panels, width, num_groups = len(panels), len(unsigned) // len(panels), unsigned.shape[1]
    quads = unsigned.view(torch.int32).view(num_panels, width, num_groups, -1)
    scales = weight.scales[features].view(num_panels, 2, width // 2, num_groups)
    groups = panels.view(num_panels, num_groups, -1)
    groups[..., : width // 2] = scales.permute(0, 3, 2, 1).flatten(2).view(torch.int32)
    groups[..., width // 2 :].view(num_panels, num_groups, -1, width).copy_(quads.permute(0, 2, 3, 1))


class NativePacker(WeightPacker):
    formats: Mapping[WeightFormat, NativeFormat] = {
        WeightFormat.DENSE: NativeFormat("linear_bf16", 2, 32, _pack_bf16),
        WeightFormat.INT8: NativeFormat("linear_int8", 1 + 2 / INT8_GROUP_SIZE, INT8_GROUP_SIZE, _pack_int8),
    }

    dtype = torch.bfloat16

    def __init__(self, panel_width: int, pause: Callable[[], None]) -> None:
        self._panel_width = panel_width
        self._pause = pause
        self._arena = Arena()

    def pack_linear(self, parts: Sequence[LinearWeight]) -> PackedMatrix:
        native, width = self.formats[parts[0].format], self._panel_width
        out_features = sum(part.out_features for part in parts)
        padding = padded(out_features) - out_features
        biases = [part.bias.float() for part in parts if part.bias is not None]
        if any(part.out_features % 32 for part in parts):  # a panel would span two parts, or end early
            parts = [LinearWeight.stack(parts, padding)]
        num_words = (
            int(padded(parts[0].in_features, native.in_features_multiple) * width * native.bytes_per_weight) // 4
        )
        panels = self._arena.zeros((padded(out_features) // width, num_words), torch.int32)
        for part, own in zip(parts, torch.split(panels, [part.out_features // width for part in parts]), strict=True):
            for features in feature_slices(part, self._pause):
                native.pack(part, features, own[features.start // width : features.stop // width])
        return PackedMatrix(
            native.kernel, panels, out_features, pad(torch.cat(biases), (0, padding)) if biases else None
        )

    def pack_embedding(self, table: LinearWeight) -> Tensor:
        dense = table.dequantize(self.dtype).data
        return self._arena.zeros(tuple(dense.shape), torch.bfloat16).copy_(dense)

    def pack_floats(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)
