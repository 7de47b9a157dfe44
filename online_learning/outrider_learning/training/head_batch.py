"""Requests laid end to end, as a head is trained on them.

Position i of a request has the target's hidden states at token i, and token i + 1. The positions whose token is in the
reply are queries. Training unrolls the head: at step j, a query has moved on to token i + 1 + j, and its label is the
target's distribution for the next token.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from outrider.trace import Trace
from outrider_learning.replay.features import read_layer
from outrider_learning.training.losses import target_buckets, teacher_temperature

# Shapes repeat, because each new one leaves a compiled kernel behind.
_TOKENS_MULTIPLE, _QUERIES_MULTIPLE = 128, 32


class UnrolledStep(NamedTuple):
    """The inputs and labels of one unrolled step."""

    tokens: Tensor  # [queries]
    top_ids: Tensor  # [queries, NUM_TOP]
    target: Tensor  # [queries, NUM_TOP + 1]: logprobs, from `target_buckets`
    has_label: Tensor  # [queries]: 0 past the reply's end, and for padding


class HeadBatch:
    def __init__(self, traces: Sequence[Trace], aux_layers: Sequence[int], device: torch.device) -> None:
        self._traces = traces
        self._device = device
        lengths = [len(trace.tokens) - 2 for trace in traces]
        by_request = [torch.cat([read_layer(trace, layer)[:-1] for layer in aux_layers], 1) for trace in traces]
        features = torch.cat(by_request)
        # [tokens, aux layers * hidden_size]
        self.features = pad(features, (0, 0, 0, -len(features) % _TOKENS_MULTIPLE)).to(device)
        self.tokens = self._join((trace.tokens[1:-1] for trace in traces), _TOKENS_MULTIPLE)
        self.positions = self._join(map(np.arange, lengths), _TOKENS_MULTIPLE)
        ends = zip(traces, np.cumsum(lengths), strict=True)
        # [queries]: indices into the batch's tokens
        self.queries = self._join(np.arange(end - len(trace.verdicts) + 1, end) for trace, end in ends)
        distances = self.queries[:, None] - torch.arange(len(self.tokens), device=device)
        self.visible = (distances >= 0) & (distances <= self.positions[self.queries, None])  # [queries, tokens]

    def step(self, index: int) -> UnrolledStep:
        wanted = [(trace, np.arange(1, len(trace.verdicts)) + index) for trace in self._traces]
        rows = [(trace, np.minimum(places, len(trace.verdicts) - 1)) for trace, places in wanted]
        logprobs = self._join(trace.top_logprobs[places] for trace, places in rows)
        temperatures = self._join(np.full(len(places), teacher_temperature(trace)) for trace, places in rows)
        return UnrolledStep(
            self._join(trace.tokens[trace.num_prompt_tokens + places - 1] for trace, places in rows),
            self._join(trace.top_ids[places] for trace, places in rows),
            target_buckets(logprobs, temperatures.where(temperatures > 0, 1)),
            self._join(places < len(trace.verdicts) for trace, places in wanted),
        )

    def _join(self, arrays: Iterable[NDArray[np.generic]], multiple: int = _QUERIES_MULTIPLE) -> Tensor:
        joined = np.concatenate(list(arrays))
        padded = np.pad(joined, [(0, -len(joined) % multiple)] + [(0, 0)] * (joined.ndim - 1))
        return torch.tensor(
            padded, dtype=torch.float32 if joined.dtype.kind == "f" else torch.long, device=self._device
        )
