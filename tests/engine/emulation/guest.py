"""A `Library` whose code runs in another process, under an emulator.

Both processes map one file at the same address, so the recorded calls' pointers are valid in each.
"""

import ctypes
import mmap
import os
import subprocess
from contextlib import contextmanager
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import cache
from math import prod
from unittest import mock

import numpy as np
import torch

from outrider.core.block_manager import BLOCK_SIZE
from outrider.kernels.cpu.library import CBatch
from outrider.kernels.cpu.memory import Arena, padded
from outrider.kernels.cpu.recording import Recording

ADDRESS, SIZE = 1 << 44, 4 << 30  # far from where Linux and QEMU put anything. Only pages that are used take memory.


class SharedMemory:
    def __init__(self):
        self.descriptor = os.memfd_create("kernels")
        os.ftruncate(self.descriptor, SIZE)
        # Python's mmap takes no address.
        map_file = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long)(
            ("mmap", ctypes.CDLL(""))
        )
        assert map_file(ADDRESS, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self.descriptor, 0) == ADDRESS
        self._bytes = torch.frombuffer((ctypes.c_char * SIZE).from_address(ADDRESS), dtype=torch.uint8)
        self._used = 0

    def zeros(self, shape, dtype):
        start, size = self._used, prod(shape) * dtype.itemsize
        self._used += padded(size, 64) + 64
        return self._bytes[start : start + size].view(dtype).view(shape)

    def copy(self, address, size):
        """Returns the copy's address."""
        return ctypes.memmove(self.zeros((size,), torch.uint8).data_ptr(), address, size)

    def share(self, value):
        """What no arena holds is constant, such as a bias, so a copy will do."""
        if not isinstance(value, torch.Tensor) or ADDRESS <= value.data_ptr() < ADDRESS + SIZE:
            return value
        return self.copy(value.data_ptr(), value.nbytes)

    @contextmanager
    def in_use(self):
        """Makes every arena allocate here. Nothing that they hand out may be used afterwards."""
        record = Recording.record

        def record_shared(*arguments, **fields):
            return record(*arguments, **{name: self.share(value) for name, value in fields.items()})

        try:
            with mock.patch.object(Arena, "zeros", self.zeros), mock.patch.object(Recording, "record", record_shared):
                yield
        finally:
            os.ftruncate(self.descriptor, 0)
            os.ftruncate(self.descriptor, SIZE)
            self._used = 0


shared_memory = cache(SharedMemory)


class GuestLibrary:
    def __init__(self, name, command):
        """`command` runs guest.c on a build. It ends when this process does, and its input closes."""
        self.name, self._memory = name, shared_memory()
        self._process = subprocess.Popen(
            [*command, *map(str, (self._memory.descriptor, ADDRESS, SIZE))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._memory.descriptor],
            text=True,
        )
        self.is_supported = bool(self._ask("call", "is_supported") & 0xFF)
        self.panel_width, self.tile_rows = self._ask("int", "panel_width"), self._ask("int", "tile_rows")

    def start_threads(self, wanted):
        self._threads = c_int(self._ask("call", "start_threads", wanted)).value
        return self._threads

    def address(self, name):
        return self._ask("address", name)

    def replay(self, calls, batch):
        copy, shared = self._memory.copy, CBatch.from_buffer_copy(batch)
        for field, length in _count_integers(batch).items():
            setattr(shared, field, copy(getattr(batch, field), 8 * length))
        scores = self._memory.zeros((self._threads, self.tile_rows, batch.score_stride), torch.float32)
        shared.scores = scores.fill_(torch.nan).data_ptr()  # the product's is not cleared either
        calls_address, batch_address = (copy(ctypes.addressof(each), ctypes.sizeof(each)) for each in (calls, shared))
        self._ask("call", "replay", calls_address, len(calls), batch_address)

    def close(self):
        self._process.communicate()

    def _ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the emulator ended with status {self._process.wait()} at {words}"
        return int(answer)


def _count_integers(batch):
    """The length of each of a batch's arrays, as far as the kernels may read."""
    sequences = np.array((ctypes.c_int64 * 6 * batch.num_sequences).from_address(batch.sequences))
    _, num_rows, first_slot, tree_start, first_block, first_parent = sequences.T
    end_slot = first_slot + num_rows
    by_row = ["tokens", "positions", "slot_mapping", *["adapters"] * bool(batch.adapters)]
    return dict.fromkeys(by_row, batch.num_rows) | {
        "logit_rows": batch.num_logit_rows,
        "sequences": sequences.size,
        "blocks": int(max(first_block + -(-end_slot // BLOCK_SIZE))),
        "parents": int(max(first_parent + np.maximum(0, end_slot - tree_start))),
    }
