"""`Kernels.add_lora` in plain torch."""

from torch import Tensor

from outrider.models.lora_stack import LoraStack


def add_updates(adapters: Tensor, x: Tensor, output: Tensor, stack: LoraStack) -> Tensor:
    """`adapters` is [tokens]."""
    for adapter in set(adapters.tolist()):
        rows = adapters == adapter
        for rank, a_start, b_start, first_column, width in stack.updates[adapter].tolist():
            if rank:
                a = stack.weights[a_start:b_start].view(rank, -1).float()
                b = stack.weights[b_start : b_start + rank * width].view(rank, width).float()
                output[rows, first_column : first_column + width] += x[rows] @ a.T @ b
    return output
