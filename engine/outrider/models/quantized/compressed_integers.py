"""compressed-tensors' integer layouts: `pack-quantized`, and `int-quantized` with a signed byte for each weight."""

import torch
from torch import Tensor

from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.packing import count_words, unpack_bits
from outrider.models.quantized.stored_matrix import SCALE_TYPES, StoredMatrix
from outrider.models.weight_format import CODES, WeightFormat

_SCALES, _ZEROS, _PACKED = ".weight_scale", ".weight_zero_point", ".weight_packed"
_INT8_GROUP = CODES[WeightFormat.INT8].group_size or 0


class CompressedIntegerMatrix(StoredMatrix):
    def _inspect(self) -> None:
        bits = self._scheme.bits
        out_features, in_features = self._find_shape()
        weight_format = WeightFormat.UINT8 if bits > 4 else WeightFormat.UINT4
        self._describe(out_features, in_features, weight_format, f"compressed-tensors {bits}-bit")
        self._check_block_shape(_SCALES, SCALE_TYPES)
        self._inspect_group_index(".weight_g_idx")
        if self._scheme.is_symmetric:
            self._claim(_ZEROS)  # early releases stored these zeros
        elif self._files.describe(self._module + _ZEROS)[0] == "I32" and self._scheme.block_rows == 1:
            self._check(_ZEROS, ("I32",), (count_words(out_features, bits), self._num_groups))
        else:
            self._check_block_shape(_ZEROS, ("I8",))
        self._stored_group_size = self.header.group_size
        if self._fits_int8():
            self.header = self.header._replace(format=WeightFormat.INT8, group_size=_INT8_GROUP)

    def _find_shape(self) -> tuple[int, ...]:
        if not self._has(_PACKED):
            return self._find(".weight", ("I8",), ndim=2)
        self._find(_PACKED, ("I32",), ndim=2)
        self._check(".weight_shape", ("I64", "I32"), (2,))
        out_features, in_features = self._read(".weight_shape").tolist()
        self._check(_PACKED, ("I32",), (out_features, count_words(in_features, self._scheme.bits)))
        return out_features, in_features

    def _fits_int8(self) -> bool:
        """That format has the fastest kernels. Repeating a scale for each of its groups changes no value."""
        return (
            self._scheme.bits == 8
            and self._scheme.is_symmetric
            and self._input_order is None
            and self._files.describe(self._module + _SCALES)[0] == "BF16"
            and (self._num_groups == 1 or self.header.group_size % _INT8_GROUP == 0)
        )

    def read(self) -> LinearWeight:
        scales, width = self._repeat_blocks(self._read_scales(_SCALES)), self.header.in_features
        suffix = _PACKED if self._has(_PACKED) else ".weight"
        stored = self._read(suffix)

        def read_rows(rows: slice) -> Tensor:
            return self._to_codes(suffix, stored[rows], width)

        if self.header.format is WeightFormat.INT8:
            return self._build(read_rows, scales[:, torch.arange(0, width, _INT8_GROUP) // self._stored_group_size])
        return self._build(read_rows, scales, self._read_zeros())

    def _read_zeros(self) -> Tensor:
        out_features = self.header.out_features
        if self._scheme.is_symmetric:
            return torch.full((out_features, self._num_groups), 1 << self._scheme.bits - 1, dtype=torch.uint8)
        stored = self._read(_ZEROS)
        by_group = stored.T if stored.dtype == torch.int32 else self._repeat_blocks(stored).T
        return self._to_codes(_ZEROS, by_group, out_features).T

    def _to_codes(self, suffix: str, stored: Tensor, length: int) -> Tensor:
        """A code is the signed value plus half of the range. Packed words hold it so already."""
        bits = self._scheme.bits
        if stored.dtype == torch.int32:
            return unpack_bits(stored, bits, length)
        codes = stored.view(torch.uint8) + (1 << bits - 1)
        if bits < 8 and codes.max() >> bits:
            raise self._error(suffix, f"holds values of more than {bits} bits")
        return codes
