"""Memory as the C kernels want it: on huge pages, and padded to whole vectors."""

import contextlib
import mmap
from math import prod

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MIN_MAPPING = 256 << 20


def padded(width: int, multiple: int = 32) -> int:
    return -(-width // multiple) * multiple


class Arena:
    """Hands out zeroed tensors that lie end to end on huge pages. A page takes memory only once it is touched."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        taken = padded(size, 64) + 64  # a kernel may read one vector past the last row
        if taken > len(self._rest):
            memory = mmap.mmap(-1, max(taken, _MIN_MAPPING) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            mapping = torch.frombuffer(memory, dtype=torch.uint8)
            self._rest = mapping[-mapping.data_ptr() % _HUGE_PAGE :]
        tensor, self._rest = self._rest[:size], self._rest[taken:]
        return tensor.view(dtype).view(shape)
