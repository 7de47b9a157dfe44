"""Reads a trace's stored hidden states as tensors."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.trace import Trace

_ALL = slice(None)


def read_layer(trace: Trace, layer: int, positions: NDArray[np.intp] | slice = _ALL) -> Tensor:
    """Returns the target's hidden states at one layer, as [positions, hidden_size]."""
    assert trace.features is not None
    return torch.tensor(trace.features.by_layer[layer][positions]).view(torch.bfloat16)
