"""The CUDA back end, on a GPU if there is one and under Triton's interpreter if not."""

import torch

from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.reference.backend import TorchBackend
from outrider.models.checkpoint import Checkpoint
from outrider.runner.model_runner import LocalModelRunner

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def both_runners(folder, dtype=torch.float32):
    """Triton's, and the reference in fp32 on the CPU."""
    backends = TritonBackend(DEVICE, dtype, 1), TorchBackend(torch.device("cpu"), torch.float32, 1)
    return [LocalModelRunner(Checkpoint(folder), backend, 40, 512) for backend in backends]
