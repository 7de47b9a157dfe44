"""Forward passes as CUDA graphs: one for each bucket of batch sizes, all reading one static array."""

import gc
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels.reference.kv_cache import upload

# Beyond the last, a pass is long enough to hide the launching of its kernels.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
CAPACITY = 1 << 22  # integers


def find_bucket(num_tokens: int) -> int | None:
    return next((bucket for bucket in BUCKETS if bucket >= num_tokens), None)


class Graphs:
    def __init__(
        self, device: torch.device, forward: Callable[[Tensor, int], Tensor], idle: Callable[[int], NDArray[np.int32]]
    ) -> None:
        """`forward` runs an encoded batch of a given size. `idle` encodes a batch of that size with only padding."""
        self._array = torch.zeros(CAPACITY, dtype=torch.int32, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._forward = None if pool else forward
        if pool:
            gc.collect()  # freeing another graph during a capture would break it
        for bucket in reversed(BUCKETS):  # the smaller ones then fit in the memory of the first
            self._fill(idle(bucket))
            if pool:
                forward(self._array, bucket)  # compiles its kernels, which cannot happen during a capture
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    self._graphs[bucket] = graph, forward(self._array, bucket)

    def replay(self, encoded: NDArray[np.int32], bucket: int) -> Tensor:
        self._fill(encoded)
        if self._forward:  # a CPU has no graphs, and makes the same calls on the same array
            return self._forward(self._array, bucket)
        graph, logits = self._graphs[bucket]
        graph.replay()
        return logits

    def _fill(self, encoded: NDArray[np.int32]) -> None:
        self._array[: len(encoded)] = upload(encoded, self._array.device)
