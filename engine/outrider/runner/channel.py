"""Carries rank 0's commands to the other tensor-parallel ranks."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PASS_TIMEOUT = timedelta(minutes=10)  # ranks also wait this long for each other's start and first compilation
_IDLE_TIMEOUT = timedelta(days=3650)
_HEADER_SIZE = 32


@dataclass(frozen=True)
class Ranks:
    size: int
    meeting: Path  # a file that does not exist yet, in a private folder


class Channel:
    """A command is a few numbers, which go from host to host, and arrays, which go from device to device.

    It fails once a rank's process has ended.
    """

    def __init__(self, ranks: Ranks, rank: int) -> None:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        if has_gpu := torch.cuda.is_available():
            torch.cuda.set_device(rank % torch.cuda.device_count())  # under Ray, a rank sees only its own
        backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
        dist.init_process_group(
            backend, f"file://{ranks.meeting}", rank=rank, world_size=ranks.size, timeout=_PASS_TIMEOUT
        )
        self._group: Any = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self._sending: deque[Any] = deque()

    def share(self, value: Any = None) -> Any:
        """Returns rank 0's value. It pickles and waits, so it is for start-up."""
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def send(self, numbers: Sequence[int], arrays: Sequence[Tensor]) -> None:
        """The arrays hold 64-bit integers. On a GPU, this waits for neither the device nor the other ranks."""
        while self._sending and self._sending[0].is_completed():
            self._sending.popleft().wait()  # raises if it failed
        header = [len(numbers), *numbers, len(arrays)]
        for array in arrays:
            header += array.ndim, *array.shape
        header += [0] * (_HEADER_SIZE - len(header))
        self._sending.append(dist.broadcast(torch.tensor(header), src=0, group=self._group, async_op=True))
        if any(array.numel() for array in arrays):
            dist.broadcast(torch.cat([array.flatten() for array in arrays]), src=0)

    def receive(self, device: torch.device) -> tuple[list[int], list[Tensor]]:
        header = torch.empty(_HEADER_SIZE, dtype=torch.int64)
        dist.broadcast(header, src=0, group=self._group)
        fields = iter(header.tolist())
        numbers = list(islice(fields, next(fields)))
        shapes = [tuple(islice(fields, next(fields))) for _ in range(next(fields))]
        sizes = [prod(shape) for shape in shapes]
        joined = torch.empty(sum(sizes), dtype=torch.int64, device=device)
        if any(sizes):
            dist.broadcast(joined, src=0)
        return numbers, [part.view(shape) for part, shape in zip(joined.split_with_sizes(sizes), shapes, strict=True)]
