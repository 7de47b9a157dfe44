"""GPTQ's layout: a column of `qweight` holds one output feature's codes, and a row of `qzeros` one group's zeros."""

import torch
from torch import Tensor

from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.packing import count_words, transpose, unpack_bits
from outrider.models.quantized.stored_matrix import SCALE_TYPES, StoredMatrix
from outrider.models.weight_format import WeightFormat


class GPTQMatrix(StoredMatrix):
    def _inspect(self) -> None:
        bits = self._scheme.bits
        num_words, out_features = self._find(".qweight", ("I32",), ndim=2)
        # The last word may be partly filled, and then only the group index tells the width.
        in_features = self._find(".g_idx", ("I32", "I64"), ndim=1)[0] if self._has(".g_idx") else 32 * num_words // bits
        weight_format = WeightFormat.UINT8 if bits > 4 else WeightFormat.UINT4
        self._describe(out_features, in_features, weight_format, f"GPTQ {bits}-bit")
        self._check(".qweight", ("I32",), (count_words(in_features, bits), out_features))
        self._check(".scales", SCALE_TYPES, (self._num_groups, out_features))
        self._check(".qzeros", ("I32",), (self._num_groups, count_words(out_features, bits)))
        self._inspect_group_index(".g_idx")

    def read(self) -> LinearWeight:
        words, scales = self._read(".qweight"), self._read_scales(".scales")
        bits, width, zeros = self._scheme.bits, self.header.in_features, self._read_zeros()
        return self._build(lambda rows: unpack_bits(transpose(words[:, rows]), bits, width), scales.T, zeros.T)

    def _read_zeros(self) -> Tensor:
        """Returns [groups, out_features]."""
        bits, words = self._scheme.bits, self._read(".qzeros")
        zeros, middle = unpack_bits(words, bits, self.header.out_features), 1 << bits - 1
        # Files are often labelled with the wrong version. A symmetric one's zeros are all the middle code in both.
        if self._scheme.is_symmetric and zeros.min() == zeros.max() and int(zeros[0, 0]) in (middle - 1, middle):
            return torch.full_like(zeros, middle)
        if not self._scheme.stores_zero_minus_one:
            return zeros
        if 32 % bits:
            return (zeros + 1) & (1 << bits) - 1
        # GPTQModel subtracts the ones from a whole word, so a zero of 0 has borrowed from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return unpack_bits(words + ones, bits, self.header.out_features)
