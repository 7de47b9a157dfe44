"""Captures CUDA graphs, on any thread, while the engine's thread goes on serving."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
from torch.cuda import CUDAGraph, Stream

Output = TypeVar("Output")

# A process captures one graph at a time, and destroying another graph meanwhile would break the capture.
_capturing = threading.Lock()
_retired: list[tuple[dict[int, CUDAGraph], Stream]] = []
# torch keeps a cuBLAS workspace for each stream, and may free it with a graph that was captured there. So each set
# of graphs has a stream to itself.
_spare_streams: list[Stream] = []


class Graphs(Generic[Output]):
    """One graph for each size. They share a pool of memory, so an output is valid until the next replay of any."""

    def __init__(self, passes: Mapping[int, Callable[[], Output]]) -> None:
        """Each pass must have run once, since its kernels cannot be compiled during a capture."""
        self._graphs: dict[int, CUDAGraph] = {}
        self._outputs: dict[int, Output] = {}
        with _capturing:
            _destroy_retired()
            torch.cuda.empty_cache()  # torch cannot do so during a capture, even if it runs out of memory
            free_bytes = torch.cuda.mem_get_info()[0]
            # torch deals its streams out in a circle. Nothing else here takes one of high priority.
            stream = _spare_streams.pop() if _spare_streams else Stream(priority=-1)  # type: ignore[no-untyped-call]
            weakref.finalize(self, _retire, self._graphs, stream).atexit = False
            pool = torch.cuda.graph_pool_handle()
            with torch.cuda.stream(stream):
                for size in sorted(passes, reverse=True):  # the smaller ones then fit in the memory of the first
                    # `torch.cuda.graph` would wait for the whole device before each capture.
                    self._graphs[size] = graph = CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        self._outputs[size] = passes[size]()
                    finally:
                        graph.capture_end()
            stream.synchronize()
            self.num_bytes = max(0, free_bytes - torch.cuda.mem_get_info()[0])
            _destroy_retired()

    def replay(self, size: int) -> Output:
        self._graphs[size].replay()
        return self._outputs[size]


def _retire(graphs: dict[int, CUDAGraph], stream: Stream) -> None:
    """It must not wait: the garbage collector may call it on the engine's thread, or inside a capture."""
    _retired.append((graphs, stream))
    if _capturing.acquire(blocking=False):
        try:
            _destroy_retired()
        finally:
            _capturing.release()


def _destroy_retired() -> None:
    while _retired:
        graphs, stream = _retired.pop()
        graphs.clear()
        _spare_streams.append(stream)
