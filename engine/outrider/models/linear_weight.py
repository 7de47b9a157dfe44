"""The weight of one linear layer, in whichever format it is stored or quantized to. Each matrix has its own format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

INT8_GROUP_SIZE = 64
_FEATURES_AT_ONCE = 1024
_WEIGHTS_BETWEEN_PAUSES = 1 << 22  # an output layer is as large as many other matrices together


class WeightFormat(StrEnum):
    DENSE = "dense"  # data: [out_features, in_features], in any float type
    # data: [out_features, groups, INT8_GROUP_SIZE], in int8 and padded with zeros. scales: [out_features, groups, 1]
    INT8 = "int8"


@dataclass(frozen=True)
class LinearWeight:
    format: WeightFormat
    in_features: int
    data: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None  # [out_features]

    @classmethod
    def dense(cls, matrix: Tensor, bias: Tensor | None = None) -> "LinearWeight":
        return cls(WeightFormat.DENSE, matrix.shape[1], matrix, bias=bias)

    @classmethod
    def stack(cls, parts: Sequence["LinearWeight"], padding: int = 0) -> "LinearWeight":
        """Joins the output features of weights in one format, then `padding` zero ones. Biases are left out."""

        def join(tensors: Sequence[Tensor]) -> Tensor:
            return torch.cat([*tensors, tensors[0].new_zeros(padding, *tensors[0].shape[1:])])

        scales = [part.scales for part in parts if part.scales is not None]
        data = join([part.data for part in parts])
        return cls(parts[0].format, parts[0].in_features, data, join(scales) if scales else None)

    @property
    def out_features(self) -> int:
        return len(self.data)

    def dequantize(self) -> "LinearWeight":
        """The same values as a dense weight. This is what defines a format, and what runs where it has no kernel."""
        if self.format is WeightFormat.DENSE:
            return self
        assert self.scales is not None
        return self.dense((self.data * self.scales.float()).flatten(1)[:, : self.in_features], self.bias)


def feature_slices(weight: LinearWeight, pause: Callable[[], None]) -> Iterator[slice]:
    """Cuts the output features into pieces, which keeps temporaries small. In a large matrix it pauses now and then."""
    pieces_between_pauses = max(1, _WEIGHTS_BETWEEN_PAUSES // (weight.in_features * _FEATURES_AT_ONCE))
    for count, start in enumerate(range(0, weight.out_features, _FEATURES_AT_ONCE), 1):
        if count % pieces_between_pauses == 0:
            pause()
        yield slice(start, min(weight.out_features, start + _FEATURES_AT_ONCE))


def quantize_int8(weight: LinearWeight, pause: Callable[[], None] = lambda: None) -> LinearWeight:
    """Rounds a dense weight to the nearest, with a bfloat16 scale for each group."""
    padding = -weight.in_features % INT8_GROUP_SIZE
    num_groups = (weight.in_features + padding) // INT8_GROUP_SIZE
    data = torch.empty(weight.out_features, num_groups, INT8_GROUP_SIZE, dtype=torch.int8)
    scales = torch.empty(weight.out_features, num_groups, 1, dtype=torch.bfloat16)
    for piece in feature_slices(weight, pause):
        groups = pad(weight.data[piece].float(), (0, padding)).view(-1, num_groups, INT8_GROUP_SIZE)  # a copy
        scales[piece] = groups.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-30) / 127
        data[piece] = groups.div_(scales[piece]).round_().clamp_(-127, 127)
    return LinearWeight(WeightFormat.INT8, weight.in_features, data, scales, weight.bias)


# The formats that a dense weight can be rounded to as it is loaded.
QUANTIZERS = {WeightFormat.INT8: quantize_int8}
