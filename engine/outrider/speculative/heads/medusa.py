"""Medusa's parallel heads. Head j reads the target's last hidden state at one token, and guesses j + 2 tokens on."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise

from outrider.core.batch import SequenceInput
from outrider.models.ops import Rows
from outrider.sampling.sampler import Row, as_rows
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.runner import HeadRunner


class MedusaRunner(HeadRunner):
    def execute(self, sequences: Sequence[SequenceInput]) -> list[Sequence[Row]]:
        """In place of tokens, segments hold the target's slots. Each logit row gives a row for every head."""
        logits = as_rows(self._run(sequences))
        ends = accumulate((sequence.num_logits * len(self._heads) for sequence in sequences), initial=0)
        return [logits[start:end] for start, end in pairwise(ends)]

    def _allocate(self, num_blocks: int) -> None:
        super()._allocate(1)  # it attends to nothing

    def _load(self, weights: HeadWeights) -> None:
        super()._load(weights)
        shapes = weights.head.shapes()

        def matrix(index: int, *names: str) -> object:
            keys = [f"heads.{index}.{name}_proj.weight" for name in names]
            return self._kernels.prepare_matrix([weights.read(key, *shapes[key]) for key in keys], None)

        self._heads = [
            (matrix(index, "gate", "up"), matrix(index, "down")) for index in range(weights.head.num_parallel)
        ]

    def _forward(self) -> Rows:
        kernels = self._kernels
        hidden = kernels.keep_logit_rows(kernels.embed(self._features[0]))
        updates = (kernels.linear(kernels.gated_silu(kernels.linear(hidden, up)), down) for up, down in self._heads)
        return reduce(kernels.join, (self._read_out(kernels.add(hidden, update)) for update in updates))
