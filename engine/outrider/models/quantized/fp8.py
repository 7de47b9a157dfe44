"""E4M3 weights with a scale for each block, row or matrix, as transformers and compressed-tensors write them."""

from dataclasses import replace

import torch
from torch import Tensor

from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.stored_matrix import EXPONENT_TYPES, SCALE_TYPES, StoredMatrix
from outrider.models.weight_format import WeightFormat

_NAN = 0x7F  # with either sign


class FP8Matrix(StoredMatrix):
    def _inspect(self) -> None:
        self._codes = codes = ".weight" if self._has(".weight") else ""  # a stack of experts has no suffix
        out_features, in_features = self._find(codes, ("F8_E4M3",), ndim=2)
        # Despite its name, `weight_scale_inv` multiplies the weights too.
        self._scales = f"{codes}_scale_inv" if self._has(f"{codes}_scale_inv") else f"{codes}_scale"
        if not self._has(self._scales):
            raise self._error(codes, "is stored as F8_E4M3, but has no weight_scale or weight_scale_inv")
        dtypes = (*SCALE_TYPES, *EXPONENT_TYPES)
        shape = self._find(self._scales, dtypes)
        # The settings of the method `fp8` do not tell a scale for each matrix or row from the other kinds.
        if shape in ((), (1,)) or (shape == (1, 1) and self._scheme.group_size is None):
            self._scheme = replace(self._scheme, group_size=None, block_rows=None)
        elif shape in ((out_features,), (out_features, 1)):
            self._scheme = replace(self._scheme, group_size=None, block_rows=1)
        self._describe(out_features, in_features, WeightFormat.FP8, "FP8")
        self._check_block_shape(self._scales, dtypes)
        self._claim(".weight_zero_point")  # early releases of compressed-tensors stored these zeros

    def read(self) -> LinearWeight:
        scales, stored = self._repeat_blocks(self._read_scales(self._scales)), self._read(self._codes).view(torch.uint8)

        def read_rows(rows: slice) -> Tensor:
            if (stored[rows] & _NAN).max() == _NAN:
                raise self._error(self._codes, "holds NaN")
            return stored[rows]

        return self._build(read_rows, scales)
