"""Rounds dense weights to the nearest as they are loaded, for `quantize` and `draft_precision`."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.models.linear_weight import LinearWeight, feature_slices
from outrider.models.weight_format import BLOCK_WEIGHTS, WeightFormat

QUANTIZATIONS = {"int8": WeightFormat.INT8, "int4": WeightFormat.Q4_K}  # by the options' values
GROUP_SIZES = {WeightFormat.INT8: 64, WeightFormat.Q4_K: 32, WeightFormat.UINT4: 32}
_LARGEST_CODE, _LARGEST_GROUP_SCALE = 15, 63
_TINY = 1e-30
_NEVER_ROUNDED = re.compile(r"\.(mlp\.gate|router|router\.proj|shared_expert_gate|in_proj_[ab])$")


def is_roundable(module: str) -> bool:
    """Routers and gates are tiny, and an error in them sends a token to other experts or stays in a state."""
    return not _NEVER_ROUNDED.search(module)


def choose_rounding(wanted: WeightFormat, in_features: int, *, is_output_layer: bool) -> WeightFormat:
    """The output layer's errors go straight into the logits, so it keeps 8 bits. Q4_K's blocks must fill a row."""
    if wanted is WeightFormat.INT8 or is_output_layer:
        return WeightFormat.INT8
    return WeightFormat.UINT4 if in_features % BLOCK_WEIGHTS else WeightFormat.Q4_K


def quantize(weight: LinearWeight, rounding: WeightFormat, pause: Callable[[], None] = lambda: None) -> LinearWeight:
    """`rounding` is what `choose_rounding` returned."""
    size = GROUP_SIZES[rounding]
    padding, fields = -weight.in_features % size, dict[str, Tensor]()
    for piece in feature_slices(weight, pause):
        values = pad(weight.data[piece], (0, padding)) if padding else weight.data[piece]
        groups = torch.unflatten(values.to(torch.float32, copy=True), 1, (-1, size))
        for name, part in _ROUNDERS[rounding](groups).items():
            if name not in fields:
                dtype = torch.uint8 if name == "data" else part.dtype
                fields[name] = torch.empty(weight.out_features, *part.shape[1:], dtype=dtype)
            fields[name][piece] = part
    return replace(weight, format=rounding, **fields)  # type: ignore[arg-type]


# Each of the following overwrites [out_features, groups, group_size] values with their codes, and returns the fields.


def _round_int8(groups: Tensor) -> dict[str, Tensor]:
    scales = (groups.abs().amax(2).clamp_(min=_TINY) / 127).bfloat16()
    return {"data": groups.div_(scales.float()[..., None]).round_().clamp_(-127, 127).add_(128), "scales": scales}


def _round_uint4(groups: Tensor) -> dict[str, Tensor]:
    depths, heights = _measure(groups)
    scales = ((depths + heights).clamp_(min=_TINY) / _LARGEST_CODE).bfloat16()
    zeros = (depths / scales).round_().clamp_(max=_LARGEST_CODE)
    codes = groups.div_(scales.float()[..., None]).round_().add_(zeros[..., None]).clamp_(0, _LARGEST_CODE)
    return {"data": codes, "scales": scales, "zeros": zeros.byte()}


def _round_q4_k(groups: Tensor) -> dict[str, Tensor]:
    depths, heights = _measure(groups)
    mins, block_mins, depths = _round_by_block(depths)
    scales, block_scales, steps = _round_by_block((depths + heights) / _LARGEST_CODE)
    codes = groups.add_(depths[..., None]).div_(steps.clamp_(min=_TINY)[..., None]).round_().clamp_(0, _LARGEST_CODE)
    return {"data": codes, "scales": scales, "mins": mins, "block_scales": block_scales, "block_mins": block_mins}


def _measure(groups: Tensor) -> tuple[Tensor, Tensor]:
    """How far each group reaches below zero, and above it."""
    return groups.amin(2).neg_().clamp_(min=0), groups.amax(2).clamp_(min=0)


def _round_by_block(by_group: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each group's integer of 6 bits, each block's scale, and their products."""
    blocks = by_group.view(len(by_group), -1, BLOCK_WEIGHTS // GROUP_SIZES[WeightFormat.Q4_K])
    scales = (blocks.amax(2, keepdim=True) / _LARGEST_GROUP_SCALE).half()
    integers = (blocks / scales.float().clamp_(min=_TINY)).round_().clamp_(max=_LARGEST_GROUP_SCALE)
    integers[(integers == 0) & (blocks > 0)] = 1  # beside an outlier, a group must not lose all its weights
    return integers.flatten(1).byte(), scales.squeeze(2), (integers * scales).flatten(1)


_ROUNDERS = {WeightFormat.INT8: _round_int8, WeightFormat.UINT4: _round_uint4, WeightFormat.Q4_K: _round_q4_k}
