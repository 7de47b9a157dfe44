"""What a request can teach a draft, gathered from the passes that served it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrider.names import SHARED
from outrider.sampling.sampler import Row, SampledRow, log_softmax, top_indices

NUM_TOP = 16
MAX_FEATURE_TOKENS = 1024
_LIKELY = -12.0  # a logprob; usually enough tokens lie above it, and only those need ranking


class Verdict(IntEnum):
    """How the draft model's first choice fared at a position. The values are stored."""

    UNTESTED = 0
    ACCEPTED = 1
    REJECTED = 2


@dataclass(frozen=True)
class Trace:
    """All but `tokens` have a row for each generated token."""

    tokens: NDArray[np.int32]  # the prompt, then the reply
    top_ids: NDArray[np.int32]  # the target's likeliest tokens, best first
    top_logprobs: NDArray[np.float16]  # before penalties, bias and temperature
    verdicts: NDArray[np.uint8]
    temperature: float
    draft_version: str
    domain: str = SHARED
    features: "Features | None" = None

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.tokens) - len(self.verdicts)


@dataclass(frozen=True)
class Features:
    """The target's hidden states at consecutive positions, up to some in the reply."""

    start: int
    by_layer: Mapping[int, NDArray[np.int16]]  # [position, width], as the bits of bfloat16


def feature_positions(num_prompt_tokens: int, num_tokens: int) -> range:
    """The prompt's end and the reply's start. The last token never goes through the target."""
    start = max(0, min(num_tokens - MAX_FEATURE_TOKENS, num_prompt_tokens - MAX_FEATURE_TOKENS // 2))
    return range(start, min(num_tokens, start + MAX_FEATURE_TOKENS) - 1)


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
        """`hits` are for the first tokens that the step emitted."""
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
