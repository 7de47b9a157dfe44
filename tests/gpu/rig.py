"""The CUDA back end, on a GPU if there is one and under Triton's interpreter if not."""

import torch

from outrider.kernels.cuda.kernels import TritonKernels
from outrider.kernels.reference import TorchKernels
from outrider.models.checkpoint import Checkpoint
from outrider.runner.model_runner import LocalModelRunner

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def both_executors(folder, dtype=torch.float32):
    """Triton's, and the reference in fp32 on the CPU."""
    checkpoint = Checkpoint(folder)
    kinds = (
        TritonKernels(checkpoint.config, DEVICE, dtype),
        TorchKernels(checkpoint.config, torch.device("cpu"), torch.float32),
    )
    return [LocalModelRunner(checkpoint, kernels, 40, 512) for kernels in kinds]
