"""Before quantized experts serve, their product must agree with torch on some rows of a real matrix."""

import torch

from outrider.errors import first_line
from outrider.kernels.cuda.moe.mixture import group_by_expert, multiply_stacks
from outrider.kernels.cuda.moe.stacks import StackBuilder
from outrider.kernels.cuda.quantized.check import SAMPLE_FEATURES
from outrider.kernels.cuda.self_check import TOLERANCES
from outrider.kernels.reference.packing import TorchPacker
from outrider.models.linear_weight import LinearWeight

_NUM_ROWS = (3, 70)  # a verify pass, and a prefill


def find_stack_fault(packer: TorchPacker, weight: LinearWeight) -> str | None:
    """Two experts get the same rows of the matrix in opposite orders, and take the tokens in turn."""
    features = torch.arange(min(SAMPLE_FEATURES, weight.out_features))
    builder, matrix = StackBuilder(), weight.select_outputs(features).dequantize().data
    for expert, order in enumerate((features, features.flip(0))):
        builder.add(expert, [weight.select_outputs(order)])
    stacks = builder.place(packer)
    for count in _NUM_ROWS:
        x = torch.randn(count, weight.in_features, generator=torch.Generator().manual_seed(0))
        try:
            groups = group_by_expert(packer.place(torch.arange(count) % 2, torch.int32), count, 2, packer.dtype)
            ours = multiply_stacks(packer.place(x), stacks, groups, len(features)).cpu()
        except Exception as error:
            return f"they cannot run on {weight.format} experts: {first_line(error)}"
        theirs = x @ matrix.T
        theirs[1::2] = theirs[1::2].flip(1)
        error_size, size = (ours - theirs).norm(), theirs.norm()
        if size.isfinite() and not error_size <= TOLERANCES[packer.dtype] * size:  # a NaN in a file is not their fault
            return f"they differ from torch by {error_size / size:.1%} on {weight.format} experts"
    return None
