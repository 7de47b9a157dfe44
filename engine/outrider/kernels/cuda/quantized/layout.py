"""The one layout of every quantized format on a GPU. It does not import Triton.

A row's weights are cut into tiles of 128. A tile holds all that its weights' values depend on, so the kernels need not
know how large the file's groups and blocks were. Its weights form 8 planes of 16. Word i holds weight i of several
planes, the first in its lowest bits, so one shift and one mask give a whole plane. No plane spans two groups.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.models.linear_weight import LinearWeight, feature_slices
from outrider.models.weight_format import BLOCK_WEIGHTS, CODES, WeightFormat

TILE, PLANE = 128, 16
HIGH_BITS_TYPES = {5: torch.uint8, 6: torch.int16}  # by a code's bits
_GROUP_SIZES = (128, 64, 32, 16)
_K_FORMATS = (WeightFormat.Q4_K, WeightFormat.Q5_K, WeightFormat.Q6_K)
_EXPONENT_BITS = {WeightFormat.FP8: 4, WeightFormat.MXFP4: 2}
# The other formats keep the file's type. bfloat16 has every power of two that MXFP4 has.
_SCALE_TYPES = {WeightFormat.MXFP4: torch.bfloat16} | dict.fromkeys(_K_FORMATS, torch.int8)


class Layout(NamedTuple):
    """What a kernel is compiled for. A tile's header has its scales, any zeros or mins, then any block's scales."""

    format: WeightFormat
    group_size: int  # it divides a tile
    scale_type: torch.dtype
    has_offsets: bool  # a byte for each group: its zero or, in a K format, its min

    @classmethod
    def typical(cls, weight_format: WeightFormat, group_size: int) -> Self:
        """For a matrix that has not been read yet."""
        size = CODES[weight_format].group_size or math.gcd(_fill_planes(group_size), TILE)
        scale_type = torch.float32 if weight_format is WeightFormat.FP8 else torch.float16
        has_offsets = weight_format in (WeightFormat.UINT4, WeightFormat.UINT8, WeightFormat.Q4_K, WeightFormat.Q5_K)
        return cls(weight_format, size, _SCALE_TYPES.get(weight_format, scale_type), has_offsets)

    @property
    def header_words(self) -> int:
        groups = TILE // self.group_size
        offset_words = self.has_offsets * -(-groups // 4)
        return -(-groups * self.scale_type.itemsize // 4) + offset_words + (self.format in _K_FORMATS)

    @property
    def bytes_per_weight(self) -> float:
        return CODES[self.format].bits / 8 + 4 * self.header_words / TILE

    @property
    def constants(self) -> dict[str, int | str]:
        """The kernels' arguments."""
        return {
            "BITS": CODES[self.format].bits,
            "EXPONENT_BITS": _EXPONENT_BITS.get(self.format, 0),
            "ZERO": CODES[self.format].zero,
            "GROUP_SIZE": self.group_size,
            "SCALE_TYPE": str(self.scale_type).removeprefix("torch."),
            "HAS_OFFSETS": self.has_offsets,
        }


class Tiles(NamedTuple):
    """The same tile of neighbouring rows lies together, so a program's loads are contiguous."""

    layout: Layout
    codes: Tensor  # [tiles, 1 or 2, out_features, 16] in int32: codes of 8 bits, or the low 4 bits of the others
    high_bits: Tensor | None  # [tiles, out_features, 16]: in uint8 for codes of 5 bits, and in int16 for those of 6
    headers: Tensor  # [tiles, header words, out_features] in int32
    input_order: Tensor | None  # [tiles * 128] in int32, with the meaning that it has in a LinearWeight


def estimate_bytes_per_weight(weight_format: WeightFormat, group_size: int) -> float:
    size = CODES[weight_format].group_size or group_size
    return Layout.typical(weight_format, size).bytes_per_weight * _fill_planes(size) / size


def _fill_planes(group_size: int) -> int:
    return group_size + -group_size % PLANE


def cut_into_tiles(weight: LinearWeight, pause: Callable[[], None] = lambda: None) -> Tiles:
    assert weight.scales is not None
    offsets, bits = weight.mins if weight.zeros is None else weight.zeros, CODES[weight.format].bits
    float_type = weight.scales.dtype if weight.scales.itemsize == 2 else torch.float32
    layout = Layout(weight.format, 0, _SCALE_TYPES.get(weight.format, float_type), offsets is not None)
    layout, groups, columns, order = _regroup(weight, layout)
    num_rows, num_tiles, low_bits = weight.out_features, len(order) // TILE, 8 if bits == 8 else 4

    codes = torch.empty(num_tiles, low_bits // 4, num_rows, PLANE, dtype=torch.int32)
    high_type = HIGH_BITS_TYPES.get(bits)
    high_bits = torch.empty(num_tiles, num_rows, PLANE, dtype=high_type) if high_type else None
    is_in_place = torch.equal(columns, torch.arange(weight.data[0].numel()))
    for piece in feature_slices(weight, pause):
        rows = weight.data[piece].flatten(1)
        planes = torch.unflatten(rows if is_in_place else rows[:, columns], 1, (num_tiles, -1, PLANE))
        codes[:, :, piece] = _pack_planes(planes & (1 << low_bits) - 1, low_bits, torch.int32).permute(1, 2, 0, 3)
        if high_bits is not None:
            high_bits[:, piece] = _pack_planes(planes >> 4, bits - 4, high_bits.dtype)[:, :, 0].transpose(0, 1)

    fields = [each[:, groups] for each in (weight.scales.to(layout.scale_type), offsets) if each is not None]
    if weight.block_scales is not None:
        by_block = [each for each in (weight.block_scales, weight.block_mins) if each is not None]
        fields.append(torch.stack(by_block, 2).half()[:, torch.arange(num_tiles) * TILE // BLOCK_WEIGHTS])
    headers = torch.cat([_as_words(each.reshape(num_rows, num_tiles, -1)) for each in fields], 2)

    is_plain = torch.equal(order, pad(torch.arange(weight.in_features), (0, -weight.in_features % TILE), value=-1))
    return Tiles(layout, codes, high_bits, headers.permute(1, 2, 0).contiguous(), None if is_plain else order.int())


def _regroup(weight: LinearWeight, layout: Layout) -> tuple[Layout, Tensor, Tensor, Tensor]:
    """Fills whole tiles with groups of a size that divides a tile.

    Returns the layout with that size, each new group's old group, and each new column's old column and input feature.
    """
    num_groups, old_size = weight.data.shape[1:]
    order = torch.arange(num_groups * old_size) if weight.input_order is None else weight.input_order
    order = torch.where(order < weight.in_features, order, -1)
    if CODES[weight.format].group_size:
        size, groups, columns = old_size, torch.arange(num_groups), torch.arange(len(order))
    else:
        # Columns without an input are dropped. Under tensor parallelism they can be most of a group.
        used = (order >= 0).nonzero().flatten()
        counts = torch.bincount(used // old_size, minlength=num_groups)

        def count_bytes(size: int) -> float:
            num_tiles = -(-int((-(-counts // size)).sum()) * size // TILE)
            return num_tiles * layout._replace(group_size=size).bytes_per_weight

        size = min(_GROUP_SIZES, key=count_bytes)
        pieces = -(-counts // size)
        groups, gaps = torch.arange(num_groups).repeat_interleave(pieces), pieces * size - counts
        columns = torch.full((len(groups) * size,), -1)
        columns[torch.arange(len(used)) + (gaps.cumsum(0) - gaps)[used // old_size]] = used
    padding = -len(columns) % TILE if len(columns) else TILE
    groups, columns = pad(groups, (0, padding // size)), pad(columns, (0, padding), value=-1)
    return layout._replace(group_size=size), groups, columns.clamp(min=0), torch.where(columns < 0, -1, order[columns])


def _pack_planes(planes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """[rows, tiles, 8, 16] in uint8 -> [rows, tiles, words of each column, 16]."""
    in_a_byte = torch.unflatten(planes, 2, (bits, -1)).unbind(3)
    packed = in_a_byte[0].clone()
    for index, plane in enumerate(in_a_byte[1:], 1):
        packed |= plane << index * bits
    return torch.stack(torch.unflatten(packed, 2, (-1, dtype.itemsize)).unbind(3), 4).view(dtype).squeeze(4)


def _as_words(field: Tensor) -> Tensor:
    """Pads the last axis to whole words, since a GPU prefetches nothing smaller."""
    as_bytes = field.flatten().view(torch.uint8).view(*field.shape[:2], -1)
    return pad(as_bytes, (0, -as_bytes.shape[2] % 4)).view(torch.int32)
