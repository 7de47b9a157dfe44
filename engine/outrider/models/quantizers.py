"""Rounds dense weights as they are loaded."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

from outrider.models.linear_weight import LinearWeight, feature_slices
from outrider.models.weight_format import WeightFormat

_INT8_GROUP_SIZE = 64


def quantize_int8(weight: LinearWeight, pause: Callable[[], None] = lambda: None) -> LinearWeight:
    """Rounds to the nearest, with a bfloat16 scale for each group."""
    padding = -weight.in_features % _INT8_GROUP_SIZE
    num_groups = (weight.in_features + padding) // _INT8_GROUP_SIZE
    data = torch.empty(weight.out_features, num_groups, _INT8_GROUP_SIZE, dtype=torch.uint8)
    scales = torch.empty(weight.out_features, num_groups, dtype=torch.bfloat16)
    for piece in feature_slices(weight, pause):
        groups = pad(weight.data[piece].float(), (0, padding)).view(-1, num_groups, _INT8_GROUP_SIZE)  # a copy
        scales[piece] = groups.abs().amax(dim=-1).clamp_(min=1e-30) / 127
        data[piece] = groups.div_(scales[piece, :, None]).round_().clamp_(-127, 127).add_(128)
    return LinearWeight(WeightFormat.INT8, weight.in_features, data, scales, bias=weight.bias)


QUANTIZERS = {WeightFormat.INT8: quantize_int8}
