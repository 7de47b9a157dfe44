"""Requests laid end to end, as a head is trained on them.

Row i of a request has the target's features at token i, and token i + 1. The rows whose token is of the reply are
queries. At step j, a query has moved on to token i + 1 + j, and is taught the target's distribution for the next.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from outrider.trace import Trace
from outrider_learning.training.losses import target_buckets, teaching_temperature

# Shapes repeat, because each new one leaves a compiled kernel behind.
_ROWS_MULTIPLE, _QUERIES_MULTIPLE = 128, 32


class Step(NamedTuple):
    """For each query."""

    tokens: Tensor
    top_ids: Tensor
    target: Tensor
    is_taught: Tensor  # not past the reply's end, and not padding


def read_layer(trace: Trace, layer: int) -> Tensor:
    assert trace.features is not None
    return torch.tensor(trace.features.by_layer[layer]).view(torch.bfloat16)


class HeadBatch:
    def __init__(self, traces: Sequence[Trace], taps: Sequence[int], device: torch.device) -> None:
        self._traces = traces
        self._device = device
        lengths = [len(trace.tokens) - 2 for trace in traces]
        features = torch.cat([torch.cat([read_layer(trace, tap)[:-1] for tap in taps], 1) for trace in traces])
        self.features = pad(features, (0, 0, 0, -len(features) % _ROWS_MULTIPLE)).to(device)
        self.tokens = self._join((trace.tokens[1:-1] for trace in traces), _ROWS_MULTIPLE)
        self.positions = self._join(map(np.arange, lengths), _ROWS_MULTIPLE)
        ends = zip(traces, np.cumsum(lengths), strict=True)
        self.queries = self._join(np.arange(end - len(trace.verdicts) + 1, end) for trace, end in ends)
        distances = self.queries[:, None] - torch.arange(len(self.tokens), device=device)
        self.visible = (distances >= 0) & (distances <= self.positions[self.queries, None])  # [query, row]

    def step(self, index: int) -> Step:
        wanted = [(trace, np.arange(1, len(trace.verdicts)) + index) for trace in self._traces]
        rows = [(trace, np.minimum(places, len(trace.verdicts) - 1)) for trace, places in wanted]
        logprobs = self._join(trace.top_logprobs[places] for trace, places in rows)
        temperatures = self._join(np.full(len(places), teaching_temperature(trace)) for trace, places in rows)
        return Step(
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
