"""Before a quantized layout serves, its kernels must agree with torch on some rows of a real matrix."""

import torch

from outrider.errors import first_line
from outrider.kernels.cuda.quantized.linear import QuantizedLinear
from outrider.kernels.cuda.self_check import TOLERANCES
from outrider.models.linear_weight import LinearWeight

SAMPLE_FEATURES = 80  # more than a program takes
_NUM_ROWS = (3, 70)  # a verify pass, and a prefill


def find_quantized_fault(packed: QuantizedLinear, weight: LinearWeight) -> str | None:
    """Says how `packed` differs from `weight`, which has no bias, or returns None."""
    matrix, device = weight.dequantize().data, packed.tiles.codes.device
    x = torch.randn(max(_NUM_ROWS), weight.in_features, generator=torch.Generator().manual_seed(0))
    try:
        results = [(packed.multiply(x[:count].to(device)).cpu(), x[:count] @ matrix.T) for count in _NUM_ROWS]
        tokens = torch.tensor([len(matrix) - 1, 0])
        results.append((packed.embed(tokens.to(device)).cpu(), matrix[tokens]))
    except Exception as error:
        return f"they cannot run on {weight.format} weights: {first_line(error)}"
    for ours, theirs in results:
        error_size, size = (ours - theirs).norm(), theirs.norm()
        if size.isfinite() and not error_size <= TOLERANCES[packed.dtype] * size:  # a NaN in a file is not their fault
            return f"they differ from torch by {error_size / size:.1%} on {weight.format} weights"
    return None
