"""Records `Kernels.add_lora` for csrc/lora.c."""

from outrider.kernels.cpu.recording import Buffer
from outrider.models.lora_stack import LoraStack


def record_lora(x: Buffer, output: Buffer, stack: LoraStack) -> Buffer:
    num_updates = stack.updates.shape[1]
    shrunk = x.recording.allocate(num_updates * stack.max_rank)
    sizes = {"num_heads": num_updates, "depth": stack.max_rank, "other_width": stack.max_width}
    return x.recording.record(
        "add_lora", x, output, weights=stack.weights, details=stack.updates, staging=shrunk.tensor, **sizes
    )
