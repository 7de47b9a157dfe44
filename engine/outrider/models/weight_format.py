"""The formats that a matrix can have in memory. It does not import torch.

A quantized matrix holds one unsigned code for each weight. Each row's weights form groups that share a scale.
"""

from enum import StrEnum
from typing import NamedTuple

BLOCK_WEIGHTS = 256  # in a block of a K format, whose groups' scales are small integers times the block's scale
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class WeightFormat(StrEnum):
    """Each comment gives the value of a weight."""

    DENSE = "dense"
    INT8 = "int8"  # scale * (code - 128), with bfloat16 scales
    Q8_0 = "Q8_0"  # scale * (code - 128), with float16 scales
    Q5_0 = "Q5_0"  # scale * (code - 16), with float16 scales
    Q4_0 = "Q4_0"  # scale * (code - 8), with float16 scales
    Q4_K = "Q4_K"  # block_scale * scale * code - block_min * min, with scales and mins of 6 bits in uint8
    Q5_K = "Q5_K"  # the same
    Q6_K = "Q6_K"  # block_scale * scale * (code - 32), with int8 scales
    MXFP4 = "MXFP4"  # scale * E2M1_VALUES[code], with scales that are powers of two
    UINT4 = "uint4"  # scale * (code - zero), with scales of any float type
    UINT8 = "uint8"  # the same
    FP8 = "fp8"  # scale * the code read as float8_e4m3fn, with scales of any float type


class Codes(NamedTuple):
    bits: int
    group_size: int | None  # None where the file chooses it
    zero: int = 0  # the code that stands for 0 in every group


CODES = {
    WeightFormat.INT8: Codes(8, 64, 128),
    WeightFormat.Q8_0: Codes(8, 32, 128),
    WeightFormat.Q5_0: Codes(5, 32, 16),
    WeightFormat.Q4_0: Codes(4, 32, 8),
    WeightFormat.Q4_K: Codes(4, 32),
    WeightFormat.Q5_K: Codes(5, 32),
    WeightFormat.Q6_K: Codes(6, 16, 32),
    WeightFormat.MXFP4: Codes(4, 32),
    WeightFormat.UINT4: Codes(4, None),
    WeightFormat.UINT8: Codes(8, None),
    WeightFormat.FP8: Codes(8, None),
}


class MatrixHeader(NamedTuple):
    """What is known of a stored matrix before its weights are read."""

    out_features: int
    in_features: int
    format: WeightFormat  # that it is read as: DENSE for a quantized type that has no format here
    group_size: int = 0  # of a quantized format
    quantized_as: str | None = None  # as its users would name it: "Q4_K", "IQ2_XS" or "AWQ 4-bit"

    @property
    def num_weights(self) -> int:
        return self.out_features * self.in_features
