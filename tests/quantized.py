"""Random matrices in each quantized format, which use every code and have values like a trained layer's."""

import torch

from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import BLOCK_WEIGHTS, CODES, WeightFormat

K_FORMATS = (WeightFormat.Q4_K, WeightFormat.Q5_K, WeightFormat.Q6_K)


def random_weight(weight_format, out_features, in_features, group_size=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    bits, size = CODES[weight_format].bits, CODES[weight_format].group_size or group_size or 128
    groups = out_features, -(-in_features // size)
    blocks = out_features, -(-in_features // BLOCK_WEIGHTS)

    def integers(low, high, shape, dtype=torch.uint8):
        return torch.randint(low, high, shape, generator=generator, dtype=dtype)

    def floats(mean, shape, dtype=torch.float16):
        return ((torch.rand(shape, generator=generator) + 0.5) * mean).to(dtype)

    data, step = integers(0, 1 << bits, (*groups, size)), 3 * in_features**-0.5 / (1 << bits)
    if weight_format is WeightFormat.Q6_K:
        fields = {"scales": integers(-128, 128, groups, torch.int8), "block_scales": floats(step / 64, blocks)}
    elif weight_format in K_FORMATS:
        fields = {"scales": integers(0, 64, groups), "block_scales": floats(step / 32, blocks)}
        fields |= {"mins": integers(0, 64, groups), "block_mins": floats(step * (1 << bits) / 64, blocks)}
    elif weight_format is WeightFormat.MXFP4:
        fields = {"scales": floats(step, groups, torch.float32).log2().round().exp2()}
    elif weight_format is WeightFormat.FP8:
        data[data & 127 == 127] = 0  # NaN
        fields = {"scales": floats(step, groups, torch.float32)}
    elif weight_format is WeightFormat.INT8:
        fields = {"scales": floats(step, groups, torch.bfloat16)}
    elif weight_format in (WeightFormat.UINT4, WeightFormat.UINT8):
        fields = {"scales": floats(step, groups), "zeros": integers(0, 1 << bits, groups)}
    else:
        fields = {"scales": floats(step, groups) * (integers(0, 2, groups).half() * 2 - 1)}
    return LinearWeight(weight_format, in_features, data, **fields)
