"""The weight of one linear layer, between a file's layout and a back end's. Each matrix has its own format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.models.weight_format import BLOCK_WEIGHTS, CODES, E2M1_VALUES, WeightFormat

_WEIGHTS_AT_ONCE = 1 << 19  # so that the temporaries stay in the CPU's cache
_FEATURES_MULTIPLE = 32
_WEIGHTS_BETWEEN_PAUSES = 1 << 22  # an output layer is as large as many other matrices together
_GROUP_FIELDS, _BLOCK_FIELDS = ("data", "scales", "zeros", "mins"), ("block_scales", "block_mins")


@dataclass(frozen=True, eq=False)
class LinearWeight:
    """`WeightFormat` says which of the tensors a format has. A row's last group and last block may be partial."""

    format: WeightFormat
    in_features: int
    data: Tensor  # dense: [out_features, in_features]. Otherwise codes: [out_features, groups, group_size], in uint8
    scales: Tensor | None = None  # [out_features, groups]
    zeros: Tensor | None = None  # [out_features, groups], in uint8
    mins: Tensor | None = None  # [out_features, groups], in uint8
    block_scales: Tensor | None = None  # [out_features, blocks], in float16
    block_mins: Tensor | None = None  # [out_features, blocks], in float16
    # [groups * group_size], in int64: the input feature that each code multiplies, or -1 for none. Without it, the
    # codes go in the order of the features, and those past the last multiply none.
    input_order: Tensor | None = None
    bias: Tensor | None = None  # [out_features]

    @classmethod
    def dense(cls, matrix: Tensor, bias: Tensor | None = None) -> "LinearWeight":
        return cls(WeightFormat.DENSE, matrix.shape[1], matrix, bias=bias)

    @classmethod
    def stack(cls, parts: Sequence["LinearWeight"], padding: int = 0) -> "LinearWeight":
        """Joins the output features of weights that `can_stack`, then `padding` zero ones. Biases are left out."""
        joined = {}
        for name, first in parts[0]._tensors().items():
            rest = [getattr(part, name) for part in parts[1:]] + [first.new_zeros(padding, *first.shape[1:])]
            joined[name] = torch.cat([first, *rest]) if len(parts) > 1 or padding else first
        return replace(parts[0], bias=None, **joined)  # type: ignore[arg-type]

    @property
    def out_features(self) -> int:
        return len(self.data)

    @property
    def group_size(self) -> int:
        return 0 if self.format is WeightFormat.DENSE else self.data.shape[2]

    def can_stack(self, other: "LinearWeight") -> bool:
        if self.format != other.format or self.data.shape[1:] != other.data.shape[1:]:
            return False
        if self.input_order is None or other.input_order is None:
            return self.input_order is other.input_order
        return torch.equal(self.input_order, other.input_order)

    def select_outputs(self, features: slice | Tensor) -> "LinearWeight":
        """The bias is left out."""
        return replace(self, bias=None, **{name: each[features] for name, each in self._tensors().items()})  # type: ignore[arg-type]

    def select_inputs(self, features: slice, padding: int = 0) -> "LinearWeight":
        """Keeps a range of the input features, then `padding` that count for nothing. No weight's value changes."""
        width = features.stop - features.start
        if self.format is WeightFormat.DENSE:
            return self.dense(pad(self.data[:, features], (0, padding)), self.bias)
        num_groups, size = self.data.shape[1:]
        if num_groups == 1 and self.input_order is None and CODES[self.format].group_size is None:
            data = pad(self.data[..., features], (0, padding))  # the one group shrinks to the range
            order = pad(torch.arange(width), (0, padding), value=-1) if padding else None
            return replace(self, in_features=width + padding, data=data, input_order=order)
        order = self.input_order if self.input_order is not None else torch.arange(num_groups * size)
        order = torch.where((features.start <= order) & (order < features.stop), order - features.start, -1)
        # A group or a block is kept whole if any of its weights is kept.
        unit = size if self.block_scales is None else BLOCK_WEIGHTS
        used = (order >= 0).nonzero().flatten().tolist() or [0]
        start, end = used[0] // unit * unit, -(-(used[-1] + 1) // size) * size
        groups, blocks = slice(start // size, end // size), slice(start // unit, -(-end // unit))
        kept = {name: each[:, blocks if name in _BLOCK_FIELDS else groups] for name, each in self._tensors().items()}
        is_plain = not padding and width > 0 and torch.equal(order[start:end][:width], torch.arange(width))
        return replace(self, in_features=width + padding, input_order=None if is_plain else order[start:end], **kept)  # type: ignore[arg-type]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> "LinearWeight":
        """The same values as a dense weight. This is what defines a format, and what runs where it has no kernel."""
        if self.format is WeightFormat.DENSE:
            return self
        matrix = torch.zeros(self.out_features, self.in_features, dtype=dtype)
        for piece in feature_slices(self):
            values = self.select_outputs(piece)._compute_values().flatten(1)
            if self.input_order is None:
                matrix[piece] = values[:, : self.in_features]
            else:
                is_used = self.input_order >= 0
                matrix[piece, self.input_order[is_used]] = values[:, is_used].to(dtype)
        return self.dense(matrix, self.bias)

    def _compute_values(self) -> Tensor:
        """Returns [out_features, groups, group_size], in float32."""
        assert self.scales is not None
        if self.format is WeightFormat.FP8:
            levels = self.data.view(torch.float8_e4m3fn).float()
        elif self.format is WeightFormat.MXFP4:
            levels = torch.tensor(E2M1_VALUES)[self.data.int()]
        else:
            levels = self.data.float().sub_(CODES[self.format].zero if self.zeros is None else self.zeros[..., None])
        values = levels.mul_(self._scale_by_block(self.scales, self.block_scales))
        return values if self.mins is None else values.sub_(self._scale_by_block(self.mins, self.block_mins))

    def _scale_by_block(self, by_group: Tensor, by_block: Tensor | None) -> Tensor:
        if by_block is None:
            return by_group.float()[..., None]
        factors = by_block.float().repeat_interleave(BLOCK_WEIGHTS // self.group_size, 1)
        return (factors[:, : by_group.shape[1]] * by_group)[..., None]

    def _tensors(self) -> dict[str, Tensor]:
        """Those that have a row for each output feature, but for the bias."""
        return {name: each for name in (*_GROUP_FIELDS, *_BLOCK_FIELDS) if (each := getattr(self, name)) is not None}


def feature_slices(
    weight: LinearWeight, pause: Callable[[], None] = lambda: None, weights_at_once: int = _WEIGHTS_AT_ONCE
) -> Iterator[slice]:
    """Cuts the output features into pieces, which keeps temporaries small. In a large matrix it pauses now and then."""
    step = _FEATURES_MULTIPLE * max(1, weights_at_once // (weight.in_features * _FEATURES_MULTIPLE))
    for count, start in enumerate(range(0, weight.out_features, step), 1):
        if count % max(1, _WEIGHTS_BETWEEN_PAUSES // weights_at_once) == 0:
            pause()
        yield slice(start, min(weight.out_features, start + step))
