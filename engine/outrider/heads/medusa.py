"""Medusa's parallel heads. Head j reads the target's last hidden state at one token, and guesses j + 2 tokens on."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise

from outrider.batch import Segment
from outrider.heads.checkpoint import HeadWeights
from outrider.heads.executor import HeadExecutor
from outrider.kernels.base import Rows
from outrider.sampling import Row, as_rows


class MedusaExecutor(HeadExecutor):
    def execute(self, segments: Sequence[Segment]) -> list[Sequence[Row]]:
        """In place of tokens, segments hold the target's slots. Each logit row gives a row for every head."""
        logits = as_rows(self._run(segments))
        ends = accumulate((segment.num_logits * len(self._heads) for segment in segments), initial=0)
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
