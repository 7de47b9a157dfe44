"""What the executors of heads have in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from torch import Tensor

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.models.ops import Kernels, Rows, Weights
from outrider.sampling.sampler import Logits
from outrider.speculative.heads.checkpoint import HeadWeights

_UNKNOWN = -1e4  # the logit of a token outside its vocabulary; finite, for a grammar may allow no other


class HeadRunner(ABC):
    def __init__(
        self,
        weights: HeadWeights,
        kernels: Kernels,
        num_blocks: int,
        features: Mapping[int, Tensor],
        target_embedding: Weights,
    ) -> None:
        """`features` are the tables of the target's taps."""
        self._kernels = kernels
        self._features = [features[layer] for layer in weights.head.taps]
        self._target_embedding = target_embedding
        self._allocate(num_blocks)
        self._load(weights)

    def with_weights(self, checkpoint: HeadWeights, on_progress: Callable[[float], None]) -> Self:
        twin = copy.copy(self)
        twin._kernels = self._kernels.sharing_cache()
        twin._kernels.pause = partial(on_progress, 0.0)
        twin._load(checkpoint)
        return twin

    def swap_weights(self, twin: Self) -> tuple[Self, Self]:
        return twin, self

    def compact_kv(self, blocks: Sequence[int], tree_start: int, path: Sequence[int]) -> None:
        raise NotImplementedError("a head's guesses are never kept")

    def _allocate(self, num_blocks: int) -> None:
        self._kernels.allocate_cache(num_blocks)

    def _load(self, weights: HeadWeights) -> None:
        kernels, width = self._kernels, weights.config.hidden_size
        self._vocabulary = weights.read_vocabulary().numpy()
        self._norm = kernels.prepare_floats(weights.read("norm.weight", width))
        self._output = kernels.prepare_matrix([weights.read("lm_head.weight", len(self._vocabulary), width)], None)

    @abstractmethod
    def _forward(self) -> Rows: ...

    def _read_out(self, hidden: Rows) -> Rows:
        return self._kernels.linear(self._kernels.rms_norm(hidden, self._norm), self._output)

    def _run(self, sequences: Sequence[SequenceInput]) -> Logits:
        """Logits over the target's vocabulary: a row for each token that a logit row guesses."""
        # A GPU's digests would take the head's vocabulary for the target's.
        whole = [replace(one, sampling=None) for one in sequences]
        own = np.asarray(self._kernels.run(self._forward, ForwardBatch(whole))).reshape(-1, len(self._vocabulary))
        logits = np.full((len(own), self._kernels.config.vocab_size), _UNKNOWN, np.float32)
        for row, values in zip(logits, own, strict=True):
            row[self._vocabulary] = values
        return logits
