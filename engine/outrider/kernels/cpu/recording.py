"""Records a forward pass's kernel calls once. Each batch then replays them in one call to C, as a CUDA graph would."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outrider.core.batch import ForwardBatch, SequenceField
from outrider.kernels.backend import Forward
from outrider.kernels.cpu.library import CBatch, CCall, Library
from outrider.kernels.cpu.memory import Arena, padded
from outrider.sampling.sampler import Logits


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
        self.library = library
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
            kernel=self.library.address(kernel),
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

    def __call__(self, batch: ForwardBatch) -> Logits:
        if len(batch.tokens) >= self._max_tokens:
            self._record(padded(len(batch.tokens) + 1, 512))
        # Attention's scratch rows lie an odd number of cache lines apart, so they do not compete for one cache set.
        stride = padded(batch.max_slots, 1024) + 16
        if stride > self._scores.shape[2]:
            self._scores = np.empty((*self._scores.shape[:2], stride), np.float32)

        sequences = np.empty((len(batch.sequences), 6), np.int64)  # as `Sequence` in csrc/kernels.h
        sequences[:, :5] = batch.sequences
        sequences[:, SequenceField.TABLE_ROW] *= batch.block_tables.shape[1]
        sequences[:, 5] = np.arange(len(sequences)) * batch.parents.shape[1]
        columns = batch.tokens, batch.positions, batch.slot_mapping, batch.logit_rows
        arrays = [np.ascontiguousarray(each, np.int64) for each in (*columns, batch.block_tables, batch.parents)]
        addresses = [*(each.ctypes.data for each in arrays), sequences.ctypes.data, self._scores.ctypes.data]
        if len(batch.tokens):
            counts = len(batch.tokens), len(batch.logit_rows), len(sequences)
            record = CBatch(*counts, *addresses, self._scores.shape[2])
            if (adapters := batch.list_token_adapters()) is not None:
                record.adapters = adapters.ctypes.data
            self._replay(batch, record)
        return self._logits[: len(batch.logit_rows)]

    def _replay(self, batch: ForwardBatch, described: CBatch) -> None:
        self._library.replay(self._calls, described)

    def _record(self, max_tokens: int) -> None:
        self._max_tokens = 0  # a recording that fails must not be replayed
        self._recording = Recording(self._library, max_tokens)
        logits = self._forward(self._recording)
        self._calls = (CCall * len(self._recording.calls))(*self._recording.calls)
        self._logits: Logits = logits.tensor[:, : logits.width].numpy()
        self._max_tokens = max_tokens
