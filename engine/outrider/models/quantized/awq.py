"""AWQ's `gemm` layout: a word holds one input feature's codes for 8 output features."""

import torch
from torch import Tensor

from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.packing import transpose
from outrider.models.quantized.stored_matrix import SCALE_TYPES, StoredMatrix
from outrider.models.weight_format import WeightFormat

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its output features is


class AWQMatrix(StoredMatrix):
    def _inspect(self) -> None:
        in_features, num_words = self._find(".qweight", ("I32",), ndim=2)
        self._describe(8 * num_words, in_features, WeightFormat.UINT4, "AWQ 4-bit")
        self._check(".scales", SCALE_TYPES, (self._num_groups, 8 * num_words))
        self._check(".qzeros", ("I32",), (self._num_groups, num_words))

    def read(self) -> LinearWeight:
        words, scales, zeros = self._read(".qweight"), self._read_scales(".scales"), _unpack(self._read(".qzeros"))
        return self._build(lambda rows: _unpack(words[:, rows.start // 8 : rows.stop // 8]), scales.T, zeros)


def _unpack(words: Tensor) -> Tensor:
    """[columns, out_features / 8] -> [out_features, columns]"""
    words = transpose(words)
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for feature, nibble in enumerate(_NIBBLES):
        codes[:, feature] = words >> 4 * nibble  # which keeps the lowest byte
    return codes.bitwise_and_(15).flatten(0, 1)
