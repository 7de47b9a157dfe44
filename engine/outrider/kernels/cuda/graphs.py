"""Passes as CUDA graphs: one for each bucket of rows, all reading one static array."""

import gc
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.kernels.cuda.batch_metadata import upload

# Beyond the last, a pass is long enough to hide the launching of its kernels.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
CAPACITY = 1 << 22  # integers


def find_bucket(rows: int) -> int | None:
    return next((bucket for bucket in BUCKETS if bucket >= rows), None)


class Graphs:
    def __init__(
        self, device: torch.device, forward: Callable[[Tensor, int], Tensor], idle: Callable[[int], NDArray[np.int32]]
    ) -> None:
        """`forward` runs the plan in an array, at a size. `idle` gives a plan of that size with nothing but padding."""
        self._array = torch.zeros(CAPACITY, dtype=torch.int32, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # It refers to the owner, whose memory must not wait for the collector.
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

    def replay(self, plan: NDArray[np.int32], bucket: int) -> Tensor:
        self._fill(plan)
        if self._forward:  # a CPU has no graphs, and makes the same calls on the same array
            return self._forward(self._array, bucket)
        graph, logits = self._graphs[bucket]
        graph.replay()
        return logits

    def _fill(self, plan: NDArray[np.int32]) -> None:
        self._array[: len(plan)] = upload(plan, self._array.device)
