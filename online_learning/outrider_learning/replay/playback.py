"""What stands in for the target in a replay: it emits a logged reply, and each pass takes its predicted time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outrider.core.batch import Array, ForwardBatch, Ints, SequenceInput
from outrider.kernels.backend import Backend
from outrider.kernels.host.step import HostStepKernels
from outrider.models.kv_cache import HiddenStateCache
from outrider.sampling.sampler import Logits
from outrider.step.records import Accepted, PackedBatch, Sequences, Uploaded
from outrider.step.trees import CachedTrees, Growth, TreeBatch
from outrider.trace import Trace
from outrider_learning.costs import TARGET, Costs
from outrider_learning.replay.features import read_layer
from outrider_learning.replay.noise import draw_noise


class Playback(HostStepKernels):
    """The step's operations for one request at a time. They run on the host, and the draft on the back end's device."""

    def __init__(self, backend: Backend, costs: Costs, drafter: str | None, max_length: int, vocab_size: int) -> None:
        super().__init__(1, max_length, vocab_size, lambda: self.now)
        self.now = 0.0
        self.padded_sizes = costs.padded_sizes
        self._backend = backend
        self._target_cost, self._draft_cost = costs.model(TARGET), costs.model(drafter) if drafter else None
        self._host_seconds = costs.host_seconds
        self._has_drafted = False  # in this step
        self._level = 0  # of a drafter whose one pass gives several

    def play(self, trace: Trace, seed: int) -> None:
        """Sets the reply that the next request gets."""
        self.trace, self._seed = trace, seed

    def pack(self, *arguments: Any, **options: Any) -> PackedBatch:
        packed = super().pack(*arguments, **options)
        self.batch = packed.batch  # the host's copy
        packed.batch = self._backend.upload_batch(packed.batch)
        packed.previous_slots = self._backend.upload(packed.previous_slots)
        return packed

    def grow(
        self,
        trees: TreeBatch,
        cached: CachedTrees,
        sequences: Uploaded[Sequences],
        growth: Uploaded[Growth],
        packed: PackedBatch,
        logits: Array,
        *,
        vocabulary: Array | None = None,
        shares_logits: bool = False,
        **options: Any,
    ) -> None:
        assert self._draft_cost is not None
        self._level = self._level + 1 if shares_logits else 0
        if not shares_logits:
            self.now += self._draft_cost.predict(self.batch.shape) + self._draft_cost.per_call * (not self._has_drafted)
            self._has_drafted = True
        logits = self._backend.to_host(logits)
        vocabulary = None if vocabulary is None else self._backend.to_host(vocabulary)
        if self.trace.temperature and len(self.batch.logit_rows):
            logits = self._add_noise(logits, vocabulary, int(sequences.host.offsets[0]) + self._level)
        options |= {"vocabulary": vocabulary, "shares_logits": shares_logits}
        super().grow(trees, cached, sequences, growth, packed, logits, **options)

    def verify(
        self,
        trees: TreeBatch,
        cached: CachedTrees,
        sequences: Uploaded[Sequences],
        packed: PackedBatch,
        logits: Array,
        num_top: Ints,
    ) -> Accepted:
        self.now += self._target_cost.predict(self.batch.shape)
        self._has_drafted = False
        # Only the rows of the accepted path are read, so a node's position alone decides its token.
        following = self.trace.tokens.take(self.batch.positions[self.batch.logit_rows] + 1, mode="clip")
        logits = np.zeros((len(following), self._vocab_size), np.float32)
        logits[np.arange(len(following)), following] = 1
        return super().verify(trees, cached, sequences, packed, logits, num_top)

    def keep_accepted(self, *arguments: Any) -> tuple[Array, Array]:
        sources, destinations = map(self._backend.upload, super().keep_accepted(*arguments))
        return sources, destinations

    def begin_step(self) -> None:
        self.now += self._host_seconds

    def _add_noise(self, logits: Logits, vocabulary: Ints | None, offset: int) -> Logits:
        trace, noisy = self.trace, logits[: len(self.batch.logit_rows), : self._vocab_size].copy()
        indices = self.batch.positions[self.batch.logit_rows] + offset + 1 - trace.num_prompt_tokens
        for index in set(indices.tolist()).intersection(range(len(trace.verdicts))):
            noise = draw_noise(trace, index, self._seed, self._vocab_size)
            noisy[indices == index] += noise[: noisy.shape[1]] if vocabulary is None else noise[vocabulary]
        return noisy


class PlaybackRunner:
    """The target's model runner. It computes nothing, and only gives a head the hidden states that were stored."""

    def __init__(self, playback: Playback, aux_states: Mapping[int, HiddenStateCache]) -> None:
        self.aux_states = aux_states
        self._playback = playback

    def submit(self, batch: ForwardBatch) -> None:
        host, trace = self._playback.batch, self._playback.trace
        for layer, states in self.aux_states.items():
            rows = read_layer(trace, layer, np.minimum(host.positions, len(trace.tokens) - 2))
            states.tensor[host.slot_mapping] = rows.to(states.tensor.device)

    def copy_slots(self, sources: Array, destinations: Array) -> None:
        for states in self.aux_states.values():
            states.copy_slots(sources, destinations)

    def execute(self, sequences: Sequence[SequenceInput], width: int | None = None) -> list[Logits]:
        raise NotImplementedError("a replay is given its costs, and never profiles")


class NoText:
    """The tokenizer of a replay, which needs no text."""

    control_tokens: frozenset[int] = frozenset()
    special_markers: Mapping[str, int] = {}

    def token_bytes(self, token: int) -> bytes:
        return b""
