"""How each format's weights lie in a panel for the C kernels. csrc/layout_*.c read them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import BLOCK_WEIGHTS, CODES, WeightFormat

_IN_EACH_BYTE = 0x01010101


class Layout(NamedTuple):
    name: str  # of its record in C, after `layout_`
    unit_depth: int  # the weights of one output feature in a unit
    unit_bytes: int  # that they take
    # From a weight, the number of units and their depth to the units' fields, as [out_features, units, values].
    split: Callable[[LinearWeight, int, int], list[Tensor]]


def find_layout(weight_format: WeightFormat, group_size: int) -> Layout | None:
    """A group of several units repeats its scale in each."""
    layouts = _LAYOUTS.get(weight_format, [])
    if weight_format in (WeightFormat.UINT4, WeightFormat.UINT8):
        layouts = [each for each in layouts if group_size % each.unit_depth == 0]
    return next(iter(layouts), None)


def _as_units(values: Tensor | None, num_units: int, per_unit: int) -> Tensor:
    """[out_features, ...] -> [out_features, num_units, per_unit], padded with zeros."""
    assert values is not None
    values = values.flatten(1)
    if padding := num_units * per_unit - values.shape[1]:
        values = pad(values, (0, padding))
    return values.reshape(len(values), num_units, per_unit)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """[out_features, units, codes] -> [out_features, units, words], as unpack_quad in csrc/codes.h reads them."""
    quads = codes.contiguous().view(torch.int32)
    if bits == 8:
        return quads
    if bits == 4:
        return torch.add(quads[..., 0::2], quads[..., 1::2], alpha=16)
    if bits == 5:
        steps = torch.unflatten(quads, 2, (-1, 8))
        nibbles = steps & 0x0F * _IN_EACH_BYTE
        tops = ((steps >> 4 & _IN_EACH_BYTE) << torch.arange(8, dtype=torch.int32)).sum(-1, True, dtype=torch.int32)
        return torch.cat([torch.add(nibbles[..., 0::2], nibbles[..., 1::2], alpha=16), tops], -1).flatten(2)
    fours = torch.unflatten(quads, 2, (-1, 4))
    last = fours[..., 3].contiguous()
    words = [torch.add(fours[..., index], last >> 2 * index & 3 * _IN_EACH_BYTE, alpha=64) for index in range(3)]
    return torch.stack(words, -1).flatten(2)


def _split_dense(weight: LinearWeight, num_units: int, depth: int) -> list[Tensor]:
    return [_as_units(weight.data.bfloat16(), num_units, depth).contiguous().view(torch.int32)]


def _split_groups(weight: LinearWeight, num_units: int, depth: int) -> list[Tensor]:
    assert weight.scales is not None
    if weight.zeros is not None:  # a 16-bit scale leaves the lowest byte of a float32 free
        scales = (weight.scales.float().contiguous().view(torch.int32) + 0x80 & ~0xFF) | weight.zeros
        scales = scales.repeat_interleave(weight.group_size // depth, 1)
    elif weight.format is WeightFormat.MXFP4:
        scales = (weight.scales.float() / 2).bfloat16()
    else:
        scales = weight.scales.to(torch.bfloat16 if weight.format is WeightFormat.INT8 else torch.float16)
    codes = _pack_codes(_as_units(weight.data, num_units, depth), CODES[weight.format].bits)
    return [_as_units(scales, num_units, 1), codes]


def _split_blocks(weight: LinearWeight, num_units: int, depth: int) -> list[Tensor]:
    scales = _as_units(weight.scales, num_units, depth // weight.group_size)
    codes = _pack_codes(_as_units(weight.data, num_units, depth), CODES[weight.format].bits)
    if weight.mins is None:
        return [_as_units(weight.block_scales, num_units, 1), _pack_codes(scales, 8), codes]
    integers = _pack_codes(torch.cat([scales, _as_units(weight.mins, num_units, scales.shape[2])], 2), 6)
    return [_as_units(weight.block_scales, num_units, 1), _as_units(weight.block_mins, num_units, 1), integers, codes]


_LAYOUTS = {  # the best first
    WeightFormat.DENSE: [Layout("bf16", 32, 64, _split_dense)],
    WeightFormat.INT8: [Layout("int8", 64, 66, _split_groups)],
    WeightFormat.Q8_0: [Layout("q8_0", 32, 34, _split_groups)],
    WeightFormat.Q5_0: [Layout("q5_0", 32, 22, _split_groups)],
    WeightFormat.Q4_0: [Layout("q4_0", 32, 18, _split_groups)],
    WeightFormat.MXFP4: [Layout("mxfp4", 32, 18, _split_groups)],
    WeightFormat.UINT4: [Layout("uint4_128", 128, 68, _split_groups), Layout("uint4_32", 32, 20, _split_groups)],
    WeightFormat.UINT8: [Layout("uint8_128", 128, 132, _split_groups), Layout("uint8_32", 32, 36, _split_groups)],
    WeightFormat.Q4_K: [Layout("q4_k", BLOCK_WEIGHTS, 144, _split_blocks)],
    WeightFormat.Q5_K: [Layout("q5_k", BLOCK_WEIGHTS, 176, _split_blocks)],
    WeightFormat.Q6_K: [Layout("q6_k", BLOCK_WEIGHTS, 210, _split_blocks)],
}
