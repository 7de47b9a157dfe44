"""Runs a forward pass on the Triton kernels: as a CUDA graph if the batch is small, and eagerly if not."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from outrider.core.batch import ForwardBatch
from outrider.kernels.backend import Forward
from outrider.kernels.cuda.batch_metadata import TritonBatch, encode
from outrider.kernels.cuda.graphs import CAPACITY, Graphs, find_bucket
from outrider.kernels.cuda.sampler import sample
from outrider.kernels.reference.kv_cache import upload
from outrider.sampling.sampler import Row


class GraphedForward:
    def __init__(
        self, forward: Forward, device: torch.device, group: int, padding_slot: int, *, samples: bool, is_reused: bool
    ) -> None:
        """`group` query heads share a KV head. Of several tensor-parallel ranks, only one `samples`."""
        self.graphs: Graphs | None = None
        self._run = partial(_run, forward, group)
        self._encode = partial(encode, group=group, padding_slot=padding_slot)
        self._device = device
        self._samples = samples
        self._is_reused = is_reused

    @torch.no_grad()
    def __call__(self, batch: ForwardBatch) -> Sequence[Row]:
        num_tokens, num_logits = len(batch.tokens), len(batch.logit_rows)
        bucket = find_bucket(num_tokens) if self._is_reused else None
        if bucket and len(encoded := self._encode(batch, bucket)) <= CAPACITY:
            self.graphs = self.graphs or Graphs(self._device, self._run, partial(self._encode, ForwardBatch([])))
            logits = self.graphs.replay(encoded, bucket)
        else:
            logits = self._run(upload(self._encode(batch, num_tokens), self._device), num_tokens, max(1, num_logits))
        return sample(logits[:num_logits], batch) if self._samples else []


def _run(forward: Forward, group: int, encoded: Tensor, size: int, num_logits: int | None = None) -> Tensor:
    """Without `num_logits`, all `size` tokens get logits, since a graph's shapes are fixed."""
    batch = TritonBatch.view(encoded, size, group)
    logits: Tensor = forward(batch._replace(logit_rows=batch.logit_rows[:num_logits]))
    return logits
