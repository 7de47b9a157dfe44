"""An EAGLE-3 head: one decoder layer, whose input is a token beside a state.

A known token's state is the target's features at the token before, fused. A guess's is the output for its parent.
"""

from collections.abc import Sequence
from functools import reduce

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.core.block_manager import cache_slot
from outrider.models.decoder import Layer
from outrider.models.ops import Rows
from outrider.runner.model_runner import split_by_sequence
from outrider.sampling.sampler import Row, as_rows
from outrider.speculative.heads.checkpoint import EMBEDDING, HeadWeights
from outrider.speculative.heads.runner import HeadRunner


class EagleRunner(HeadRunner):
    def fuse(self, sequences: Sequence[SequenceInput]) -> None:
        """Sets the states of known tokens, before their pass. In place of tokens, these hold the target's slots."""
        self._fusing_kernels.run(self._fuse, ForwardBatch(sequences))

    def execute(self, sequences: Sequence[SequenceInput]) -> list[Sequence[Row]]:
        parents, children = [], []
        for sequence in sequences:
            for slot in range(max(sequence.first_slot, sequence.tree_start), sequence.end_slot):
                parent = sequence.tree_start + sequence.tree_parents[slot - sequence.tree_start]  # the root is -1
                parents.append(cache_slot(sequence.blocks, parent))
                children.append(cache_slot(sequence.blocks, slot))
        if children:
            self._kernels.copy_table_rows(self._states, parents, children)
        return split_by_sequence(as_rows(self._run(sequences)), sequences)

    def _allocate(self, num_blocks: int) -> None:
        super()._allocate(num_blocks)
        self._states = self._kernels.create_table(self._kernels.config.hidden_size)  # a pass's input, then its output

    def _load(self, weights: HeadWeights) -> None:
        super()._load(weights)
        kernels, config, width = self._kernels, weights.config, weights.config.hidden_size
        self._fusing_kernels = kernels.sharing_cache()  # each set of kernels replays one forward pass
        self._fc = kernels.prepare_matrix([weights.read("fc.weight", *weights.head.shapes()["fc.weight"])], None)
        self._embedding = self._target_embedding
        if weights.has_embedding:
            self._embedding = kernels.prepare_embedding(weights.read(EMBEDDING, config.vocab_size, width))
        self._state_norm = kernels.prepare_floats(weights.read("midlayer.hidden_norm.weight", width))
        self._layer = Layer(weights, kernels, "midlayer", 2 * width)
        self._rotary_table = kernels.prepare_floats(config.rotary_table(config.max_positions))
        self._norm_before_residual = weights.head.norm_before_residual

    def _fuse(self) -> Rows:
        kernels = self._fusing_kernels
        states = kernels.linear(reduce(kernels.join, map(kernels.embed, self._features)), self._fc)
        kernels.keep(states, self._states)
        return states

    def _forward(self) -> Rows:
        kernels, layer = self._kernels, self._layer
        state = kernels.recall(self._states)
        normed = kernels.rms_norm(state, self._state_norm)
        token = kernels.rms_norm(kernels.embed(self._embedding), layer.attention_norm)
        attended = layer.attend(kernels, kernels.join(token, normed), self._rotary_table, 0)
        hidden = layer.add_attended(kernels, normed if self._norm_before_residual else state, attended)
        hidden = layer.add_mlp(kernels, hidden)
        kernels.keep(hidden, self._states)
        return self._read_out(kernels.keep_logit_rows(hidden))
