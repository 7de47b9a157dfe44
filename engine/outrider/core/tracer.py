"""Collects a request's Trace, the training data for a draft, from the forward passes that serve it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrider.sampling.sampler import Row, SampledRow, log_softmax, top_indices
from outrider.trace import NUM_TOP, Features, Trace, Verdict

_LIKELY = -12.0  # a logprob; usually enough tokens lie above it, and only those need ranking


class Tracer:
    def __init__(self, *, with_features: bool) -> None:
        self.with_features = with_features
        self._ids: list[NDArray[np.int32]] = []
        self._logprobs: list[NDArray[np.float16]] = []
        self._verdicts: list[Verdict] = []

    def add_token(self, logits: Row) -> None:
        if isinstance(logits, SampledRow):
            self._add(logits.top_ids[:NUM_TOP], logits.top_logprobs[:NUM_TOP])
            return
        logprobs = log_softmax(logits)
        likely = np.flatnonzero(logprobs > _LIKELY)
        best = (
            likely[top_indices(logprobs[likely], NUM_TOP)] if len(likely) >= NUM_TOP else top_indices(logprobs, NUM_TOP)
        )
        self._add(best, logprobs[best])

    def end_step(self, hits: Sequence[bool]) -> None:
        """`hits` says, for the first tokens that the step emitted, whether each was the draft's first choice."""
        self._verdicts += [Verdict.ACCEPTED if hit else Verdict.REJECTED for hit in hits]
        self._verdicts += [Verdict.UNTESTED] * (len(self._ids) - len(self._verdicts))

    def finish(
        self, tokens: Sequence[int], temperature: float, draft_version: str, domain: str, features: Features | None
    ) -> Trace:
        arrays = np.array(self._ids), np.array(self._logprobs), np.array(self._verdicts, np.uint8)
        return Trace(np.array(tokens, np.int32), *arrays, temperature, draft_version, domain, features)

    def _add(self, ids: ArrayLike, logprobs: ArrayLike) -> None:
        self._ids.append(np.asarray(ids, np.int32))
        self._logprobs.append(np.asarray(logprobs).clip(min=-1e4).astype(np.float16))
