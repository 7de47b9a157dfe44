"""Records a forward pass's kernel calls once. Each batch then replays them in one call to C, as a CUDA graph would."""

import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outrider.core.batch import ForwardBatch
from outrider.kernels.backend import Forward
from outrider.kernels.cpu.library import CBatch, CCall, Library
from outrider.kernels.cpu.memory import Arena, padded
from outrider.sampling.sampler import Row, as_rows


@dataclass(frozen=True)
class Buffer:
    """[tokens, width] activations while calls are recorded. The memory is reused once nothing refers to this."""

    recording: "Recording"
    tensor: Tensor  # [max_tokens, padded width], in float32
    width: int
    logit_rows_only: bool  # whether it holds only the tokens that need logits


class Recording:
    """The native kernels' batch metadata. It stands for every batch of up to `max_tokens`, until one is replayed."""

    def __init__(self, library: Library, max_tokens: int) -> None:
        self.calls: list[CCall] = []
        self._library = library
        self._max_tokens = max_tokens
        self._arena = Arena()
        self._unused: defaultdict[int, list[Tensor]] = defaultdict(list)  # by width; this also keeps them allocated

    def allocate(self, width: int, logit_rows_only: bool = False) -> Buffer:
        unused = self._unused[padded(width)]
        tensor = unused.pop() if unused else self._arena.zeros((self._max_tokens, padded(width)), torch.float32)
        buffer = Buffer(self, tensor, width, logit_rows_only)
        weakref.finalize(buffer, unused.append, tensor)
        return buffer

    def record(self, kernel: str, x: Buffer, output: Buffer, **fields: Tensor | float | None) -> Buffer:
        """Adds a call, and returns its output. `fields` are those of `Call` in csrc/kernels.h."""
        call = CCall(
            kernel=self._library.kernel_address(kernel),
            input=x.tensor.data_ptr(),
            output=output.tensor.data_ptr(),
            input_width=x.width,
            output_width=output.width,
            logit_rows_only=output.logit_rows_only,
            **{name: value.data_ptr() if isinstance(value, Tensor) else value for name, value in fields.items()},
        )
        self.calls.append(call)
        return output


class ReplayedForward:
    def __init__(self, forward: Forward, library: Library, threads: int) -> None:
        """The calls hold bare addresses, so `forward` must keep its weights and its cache alive."""
        self._forward = forward
        self._library = library
        self._max_tokens = 0
        self._scores = np.empty((library.start_threads(threads), library.tile_rows, 0), np.float32)

    def __call__(self, batch: ForwardBatch) -> Sequence[Row]:
        if len(batch.tokens) > self._max_tokens:
            self._record(padded(len(batch.tokens), 512))
        # Attention's scratch rows lie an odd number of cache lines apart, so they do not compete for one cache set.
        stride = padded(max(sequence.end_slot for sequence in batch.sequences), 1024) + 16
        if stride > self._scores.shape[2]:
            self._scores = np.empty((*self._scores.shape[:2], stride), np.float32)

        blocks, parents, sequences = array("q"), array("q"), array("q")
        num_tokens = 0
        for sequence in batch.sequences:
            count = len(sequence.tokens)
            sequences.extend((num_tokens, count, sequence.first_slot, sequence.tree_start, len(blocks), len(parents)))
            blocks.extend(sequence.blocks)
            parents.extend(sequence.tree_parents)
            num_tokens += count
        columns = [array("q", items) for items in (batch.tokens, batch.positions, batch.slot_mapping, batch.logit_rows)]
        addresses = [items.buffer_info()[0] for items in (*columns, blocks, parents, sequences)]
        counts = (num_tokens, len(batch.logit_rows), len(batch.sequences))
        self._library.replay(self._calls, CBatch(*counts, *addresses, self._scores.ctypes.data, self._scores.shape[2]))
        return as_rows(self._logits[: len(batch.logit_rows)])

    def _record(self, max_tokens: int) -> None:
        self._max_tokens = 0  # a recording that fails must not be replayed
        self._recording = Recording(self._library, max_tokens)
        logits = self._forward(self._recording)
        self._calls = (CCall * len(self._recording.calls))(*self._recording.calls)
        self._logits = logits.tensor[:, : logits.width].numpy()
        self._max_tokens = max_tokens
