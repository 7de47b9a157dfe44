"""One forward pass: the plain record that describes it, and the flat arrays that kernels read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.core.block_manager import BLOCK_SIZE, cache_slot
from outrider.sampling.sampler import SamplingMetadata
from outrider.tree import ROOT


@dataclass(frozen=True, slots=True)
class SequenceInput:
    """One sequence's tokens in a forward pass. A slot is an index into the sequence's own part of the cache."""

    tokens: Sequence[int]
    first_slot: int  # of the first of `tokens`; the slots before it are in the cache already
    blocks: Sequence[int]
    num_logits: int  # how many of the last tokens need logits
    # The tree mask. The last len(tree_parents) slots hold tree nodes, some perhaps from earlier passes. A node sees
    # the slots before the tree, its ancestors and itself, and its position follows its parent's.
    tree_parents: Sequence[int] = field(default=())
    sampling: SamplingMetadata | None = None  # with it, a back end may return SampledRows in place of logits

    @property
    def end_slot(self) -> int:
        return self.first_slot + len(self.tokens)

    @property
    def tree_start(self) -> int:
        return self.end_slot - len(self.tree_parents)

    def positions(self) -> list[int]:
        tree_start = self.tree_start
        in_tree: list[int] = []
        for parent in self.tree_parents:
            in_tree.append(tree_start if parent == ROOT else in_tree[parent] + 1)
        return [*range(self.first_slot, tree_start), *in_tree[max(0, self.first_slot - tree_start) :]]

    def attention_mask(self, window: int | None) -> NDArray[np.bool_]:
        """Returns the mask as a matrix: [len(tokens), end_slot]."""
        token_slots = np.arange(self.first_slot, self.end_slot)
        visible = np.arange(self.end_slot) <= token_slots[:, None]
        ancestry = np.eye(len(self.tree_parents), dtype=np.bool_)
        slot_positions = np.arange(self.end_slot)
        for node, parent in enumerate(self.tree_parents):
            if parent != ROOT:
                ancestry[node] |= ancestry[parent]
        if num_tree_tokens := min(len(self.tokens), len(ancestry)):
            visible[-num_tree_tokens:, self.tree_start :] = ancestry[-num_tree_tokens:]
            slot_positions[self.tree_start :] = self.tree_start + ancestry.sum(axis=1) - 1
        if window is not None:
            visible &= slot_positions > slot_positions[token_slots, None] - window
        return visible


class BatchShape(NamedTuple):
    """What the time of a forward pass depends on."""

    num_tokens: int
    num_slots: int  # read from the cache
    num_pairs: int  # of a token and a slot that it attends to

    @classmethod
    def of(cls, sequences: Iterable[tuple[int, int]]) -> "BatchShape":
        """Takes each sequence's number of batch tokens, and the number of slots before them."""
        num_tokens = num_slots = num_pairs = 0
        for count, context in sequences:
            num_tokens += count
            num_slots += context
            num_pairs += count * (context + count // 2)
        return cls(num_tokens, num_slots, num_pairs)

    @classmethod
    def of_sequences(cls, sequences: Iterable[SequenceInput]) -> "BatchShape":
        return cls.of([(len(sequence.tokens), sequence.first_slot) for sequence in sequences])


class ForwardBatch:
    """The sequences' tokens, end to end. `positions` and `slot_mapping` have an entry for each token too."""

    def __init__(self, sequences: Sequence[SequenceInput]) -> None:
        self.sequences = sequences
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slot_mapping: list[int] = []
        self.logit_rows: list[int] = []  # the indices of the tokens that need logits
        for sequence in sequences:
            if sequence.end_slot > len(sequence.blocks) * BLOCK_SIZE:
                raise ValueError("a segment runs past its blocks")
            self.tokens += sequence.tokens
            self.positions += sequence.positions()
            self.slot_mapping += [
                cache_slot(sequence.blocks, slot) for slot in range(sequence.first_slot, sequence.end_slot)
            ]
            self.logit_rows += range(len(self.tokens) - sequence.num_logits, len(self.tokens))
