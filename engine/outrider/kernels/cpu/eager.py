"""Runs each C kernel at once, on torch's tensors, for a model that computes in torch between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider.core.batch import ForwardBatch
from outrider.kernels.cpu.kernels import NativeKernels
from outrider.kernels.cpu.library import CBatch, CCall, Library
from outrider.kernels.cpu.recording import Buffer, Recording, ReplayedForward

_ROWS_AT_ONCE = 512  # of a matrix product, whose rows need not be the batch's tokens


@dataclass(frozen=True)
class EagerBatch:
    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor
    recording: Recording  # it has the buffers, and never more than one operation's calls
    described: CBatch


class EagerNativeKernels(NativeKernels):
    """Has only the operations that such a model takes from a back end. Their activations are tensors."""

    def __init__(self, library: Library) -> None:
        self._products = Recording(library, _ROWS_AT_ONCE)

    def embed(self, batch: Any, table: Any) -> Any:
        return _finish(super().embed(batch.recording, table), batch.described).clone()

    def linear(self, x: Any, weight: Any) -> Any:
        output = x.new_empty(len(x), weight.out_features)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = x[start : start + _ROWS_AT_ONCE]
            product = super().linear(_fill(self._products, rows), weight)
            output[start : start + len(rows)] = _finish(product, CBatch(num_rows=len(rows)))
        return output

    def attention(self, batch: Any, qkv: Any, layer: Any, cache: Any) -> Any:
        attended = super().attention(batch.recording, _fill(batch.recording, qkv), layer, cache)
        return _finish(attended, batch.described).clone()

    def store_hidden(self, batch: Any, x: Any, cache: Any) -> None:
        super().store_hidden(batch.recording, states := _fill(batch.recording, x), cache)
        _finish(states, batch.described)


class EagerNativeForward(ReplayedForward):
    def _record(self, max_tokens: int) -> None:
        self._recording, self._max_tokens = Recording(self._library, max_tokens), max_tokens
        self._logits = np.empty((0, 0), np.float32)

    def _replay(self, batch: ForwardBatch, described: CBatch) -> None:
        tokens, positions, logit_rows = map(torch.tensor, (batch.tokens, batch.positions, batch.logit_rows))
        with torch.no_grad():
            self._logits = self._forward(EagerBatch(tokens, positions, logit_rows, self._recording, described)).numpy()


def _fill(recording: Recording, x: Tensor) -> Buffer:
    buffer = recording.allocate(x.shape[1])
    buffer.tensor[: len(x), : buffer.width] = x
    return buffer


def _finish(output: Buffer, batch: CBatch) -> Tensor:
    """Runs the recorded calls. The next operation may overwrite the result."""
    recording = output.recording
    calls = (CCall * len(recording.calls))(*recording.calls)
    recording.calls.clear()
    recording.library.replay(calls, batch)
    return output.tensor[: batch.num_rows, : output.width]
