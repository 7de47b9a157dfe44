"""Scores a draft on logged requests, through the kernels and in the precision that would serve it."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from outrider.batch import Segment
from outrider.cache.blocks import count_blocks
from outrider.executor import LocalExecutor
from outrider.kernels.backend import Backend
from outrider.models.checkpoint import Checkpoint
from outrider.sampling import Logits, log_softmax
from outrider.trace import Trace


def score(
    checkpoint: Checkpoint,
    backend: Backend,
    may_approximate: bool,
    traces: Sequence[Trace],
    on_progress: Callable[[float], None],
) -> NDArray[np.float64]:
    """For each request, how many of its tokens the draft's first choice would be expected to get right."""
    longest = max(len(trace.tokens) for trace in traces)
    blocks = range(count_blocks(longest))
    kernels = backend.create_kernels(checkpoint.config, may_approximate=may_approximate)
    executor = LocalExecutor(checkpoint, kernels, len(blocks), longest)
    scores = []
    for trace in traces:
        tokens = np.where(trace.tokens < checkpoint.config.vocab_size, trace.tokens, 0)[:-1].tolist()
        logits = np.asarray(executor.execute([Segment(tokens, 0, blocks, len(trace.verdicts))])[0])
        scores.append(_count_accepted(logits, trace) if np.isfinite(logits).all() else 0.0)
        on_progress(len(scores) / len(traces))
    return np.array(scores)


def _count_accepted(logits: Logits, trace: Trace) -> float:
    if not trace.temperature:
        return float((logits.argmax(axis=1) == trace.top_ids[:, 0]).sum())
    # The overlap of the two distributions at the request's temperature, with the target's cut to its top tokens.
    overlap = 0.0
    for row, ids, logprobs in zip(logits, trace.top_ids, trace.top_logprobs, strict=True):
        known = ids < len(row)
        target = log_softmax(logprobs.astype(np.float32) / trace.temperature)[known]
        overlap += float(np.exp(np.minimum(target, log_softmax(row / trace.temperature)[ids[known]])).sum())
    return overlap
