"""How fast a device reads its memory, and how much of it a forward pass must read."""

import time
from math import prod

import torch
from dummy_models import list_shapes
from transformers import LlamaConfig

_READS = 20  # behind one wait, so that launching and waiting add nothing
_VALUE_BYTES = 2


def measure_bandwidth(device: torch.device) -> float:
    """Returns the bytes a second of a sum over a buffer that no cache holds. A data sheet's figure is higher."""
    buffer = torch.ones((2 << 30 if device.type == "cuda" else 1 << 20) // 4, device=device)
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        torch.stack([buffer.sum() for _ in range(_READS)]).cpu()
        seconds.append(time.perf_counter() - started)
    return _READS * buffer.nbytes / min(seconds)


def count_bytes_read(config: LlamaConfig, context_tokens: float) -> float:
    """A pass reads every weight but the embedding, and the keys and values of all its requests' contexts."""
    weights = sum(prod(shape) for key, shape in list_shapes(config).items() if "embed_tokens" not in key)
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return _VALUE_BYTES * (weights + context_tokens * per_token)
