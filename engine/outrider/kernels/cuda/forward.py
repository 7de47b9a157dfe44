"""Runs a forward pass on the Triton kernels: as a CUDA graph if one is large enough, and eagerly if not."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from outrider.core.batch import BatchShape, ForwardBatch, SequenceField
from outrider.kernels.backend import Forward
from outrider.kernels.cuda.batch_metadata import Buffers, TritonBatch
from outrider.kernels.cuda.graphs import Graphs
from outrider.kernels.cuda.kernels import PendingLogits
from outrider.kernels.cuda.tiling import Tiling
from outrider.speculation_params import MAX_TREE_NODES

_MAX_GRAPH_NODES = 4 * MAX_TREE_NODES  # of one sequence; a draft's cache also holds nodes that are never verified


class GraphedForward:
    """It runs eagerly until `capture` has succeeded, and never captures by itself."""

    def __init__(self, forward: Forward, tiling: Tiling, device: torch.device, padding_slot: int) -> None:
        self.graphs: Graphs[Tensor | PendingLogits] | None = None
        self._forward = forward
        self._tiling = tiling
        self._device = device
        self._padding_slot = padding_slot
        self._batches: list[TritonBatch] = []
        self._sizes: Sequence[int] = ()

    @torch.no_grad()
    def capture(self, sizes: Sequence[int]) -> int:
        """Returns the bytes that the graphs take. A CPU has none, and makes the same calls on the same arrays."""
        buffers = Buffers.allocate(self._tiling, sizes[-1], _MAX_GRAPH_NODES, self._device)
        batches = [TritonBatch(buffers, self._tiling, size, size, self._padding_slot) for size in sizes]
        if self._device.type == "cuda":
            passes = {size: partial(self._forward, batch) for size, batch in zip(sizes, batches, strict=True)}
            for size, batch in zip(sizes, batches, strict=True):
                batch.fill(_only_padding(self._device))
                _finish(passes[size](), size)
            self.graphs = Graphs(passes)
        self._batches = batches
        self._sizes = sizes  # last, because another thread may be running passes
        return self.graphs.num_bytes if self.graphs else 0

    def __call__(self, batch: ForwardBatch) -> Tensor:
        sizes, num_logits, num_nodes = self._sizes, batch.logit_rows.shape[0], batch.parents.shape[1]
        size = max(1, batch.tokens.shape[0], num_logits)
        if (index := bisect_left(sizes, size)) < len(sizes) and num_nodes <= _MAX_GRAPH_NODES:
            metadata = self._batches[index]
            metadata.fill(batch)
            if self.graphs:
                return _finish(self.graphs.replay(sizes[index]), num_logits)
        else:
            buffers = Buffers.allocate(self._tiling, size, num_nodes, self._device)
            metadata = TritonBatch(buffers, self._tiling, size, max(1, num_logits), self._padding_slot)
            metadata.fill(batch)
        with torch.no_grad():
            return _finish(self._forward(metadata), num_logits)


def _finish(output: Tensor | PendingLogits, num_logits: int) -> Tensor:
    return output.compute(num_logits) if isinstance(output, PendingLogits) else output[:num_logits]


def _only_padding(device: torch.device) -> ForwardBatch:
    """Its one sequence has no tokens, so a pass on it leaves every request's slots alone."""
    sequences = torch.zeros(1, len(SequenceField), dtype=torch.int64, device=device)
    none = sequences[0, :0]
    return ForwardBatch(none, none, none, none, sequences, sequences, sequences, 0, BatchShape(0, 0, 0))
