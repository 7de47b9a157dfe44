"""E2M1 weights, of which a byte holds two neighbours, the first in its low bits."""

import torch

from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.packing import group_codes, unpack_bits
from outrider.models.quantized.stored_matrix import EXPONENT_TYPES, SCALE_TYPES, StoredMatrix
from outrider.models.weight_format import WeightFormat

_GLOBAL_SCALE = ".weight_global_scale"


class MXFP4Matrix(StoredMatrix):
    """transformers stores `_blocks` and `_scales`, and compressed-tensors `weight_packed` and `weight_scale`."""

    def _inspect(self) -> None:
        if self._has("_blocks"):
            self._codes, self._scales = "_blocks", "_scales"
            out_features, num_groups, _ = self._find(self._codes, ("U8",), ndim=3)
            self._check(self._codes, ("U8",), (out_features, num_groups, 16))
            num_bytes = 16 * num_groups
        else:
            self._codes, self._scales = ".weight_packed", ".weight_scale"
            out_features, num_bytes = self._find(self._codes, ("U8",), ndim=2)
        self._describe(out_features, 2 * num_bytes, WeightFormat.MXFP4, "MXFP4")
        self._check_block_shape(self._scales, EXPONENT_TYPES)
        self.header = self.header._replace(group_size=32)  # even if a row is shorter

    def read(self) -> LinearWeight:
        packed, scales = self._read(self._codes).flatten(1), self._repeat_blocks(self._read_scales(self._scales))
        return self._build(lambda rows: unpack_bits(packed[rows], 4, self.header.in_features), scales)


class NVFP4Matrix(StoredMatrix):
    """No kernel has its groups of 16, so it is widened to bfloat16, as compressed-tensors itself does."""

    def _inspect(self) -> None:
        out_features, num_bytes = self._find(".weight_packed", ("U8",), ndim=2)
        self._describe(out_features, 2 * num_bytes, WeightFormat.DENSE, "NVFP4")
        self._check_block_shape(".weight_scale", ("F8_E4M3",))
        self._check(_GLOBAL_SCALE, SCALE_TYPES, (1,), ())
        self.header = self.header._replace(group_size=0)

    def read(self) -> LinearWeight:
        scales = self._repeat_blocks(self._read_scales(".weight_scale")).float() / self._read_scales(_GLOBAL_SCALE)
        if not scales.isfinite().all():
            raise self._error(_GLOBAL_SCALE, "is too close to 0 to divide by")
        packed, width = self._read(".weight_packed"), self.header.in_features
        codes = group_codes(lambda rows: unpack_bits(packed[rows], 4, width), (len(scales), self._num_groups, 16))
        return LinearWeight(WeightFormat.MXFP4, width, codes, scales).dequantize(torch.bfloat16)
