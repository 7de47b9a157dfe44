"""Copies between the host and the device, and the one place where the host waits."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.step.kernels import Mark


class CudaQueue:
    """torch keeps a pinned block from being reused until the copies that are queued on it have run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stage(self, size: int, dtype: torch.dtype) -> Tensor:
        """Returns host memory from which a copy does not wait."""
        return torch.empty(size, dtype=dtype, pin_memory=True)

    def upload(self, *arrays: NDArray[Any]) -> Tensor:
        """Returns the arrays end to end, in one copy. Floats are the bits of a float64."""
        words = [np.asarray(each, np.float64).view(np.int64) if each.dtype.kind == "f" else each for each in arrays]
        staged = self.stage(sum(each.size for each in arrays), torch.int64)
        np.concatenate(words, axis=None, out=staged.numpy())
        return staged.to(self.device, non_blocking=True)

    def download(self, arrays: Sequence[Tensor]) -> list[NDArray[Any]]:
        return [array.to("cpu", non_blocking=True).numpy() for array in arrays]  # into pinned memory

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def wait(self, mark: Mark) -> None:
        mark.synchronize()

    def seconds_between(self, start: Mark, end: Mark) -> float:
        return float(start.elapsed_time(end)) / 1000


class _Moment(NamedTuple):
    num_downloads: int
    seconds: float


class InterpreterQueue(CudaQueue):
    """On a CPU, where everything runs at once. A download holds nonsense until it is waited for, as on a GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._pending: deque[tuple[NDArray[Any], NDArray[Any]]] = deque()
        self._num_delivered = 0

    def stage(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype)

    def download(self, arrays: Sequence[Tensor]) -> list[NDArray[Any]]:
        values = [array.numpy().copy() for array in arrays]
        copies = [np.full_like(each, np.nan if each.dtype.kind == "f" else -(2**30)) for each in values]
        self._pending.extend(zip(copies, values, strict=True))
        return copies

    def mark(self) -> Mark:
        return _Moment(self._num_delivered + len(self._pending), time.perf_counter())

    def wait(self, mark: Mark) -> None:
        while self._num_delivered < mark.num_downloads:
            np.copyto(*self._pending.popleft())
            self._num_delivered += 1

    def seconds_between(self, start: Mark, end: Mark) -> float:
        return float(end.seconds - start.seconds)
