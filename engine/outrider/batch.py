"""One forward pass: the plain record that describes it, and the flat arrays that kernels read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.cache.blocks import BLOCK_SLOTS, cache_slot
from outrider.sampling import Reading
from outrider.tree import ROOT


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's rows in a pass. A slot is an index into the sequence's own part of the cache."""

    tokens: Sequence[int]
    first_slot: int
    blocks: Sequence[int]
    num_logits: int  # how many of the last rows need logits
    # The tree mask. The last len(tree_parents) slots hold tree nodes, some perhaps from earlier passes. A node sees
    # the slots before the tree, its ancestors and itself, and its position follows its parent's.
    tree_parents: Sequence[int] = field(default=())
    reading: Reading | None = None  # with it, a back end may return digests in place of logits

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

    def visibility(self, window: int | None) -> NDArray[np.bool_]:
        """The mask spelled out, as [row, slot]."""
        row_slots = np.arange(self.first_slot, self.end_slot)
        visible = np.arange(self.end_slot) <= row_slots[:, None]
        ancestry = np.eye(len(self.tree_parents), dtype=np.bool_)
        slot_positions = np.arange(self.end_slot)
        for node, parent in enumerate(self.tree_parents):
            if parent != ROOT:
                ancestry[node] |= ancestry[parent]
        if tree_rows := min(len(self.tokens), len(ancestry)):
            visible[-tree_rows:, self.tree_start :] = ancestry[-tree_rows:]
            slot_positions[self.tree_start :] = self.tree_start + ancestry.sum(axis=1) - 1
        if window is not None:
            visible &= slot_positions > slot_positions[row_slots, None] - window
        return visible


class PassShape(NamedTuple):
    """What a pass's time depends on."""

    rows: int
    slots: int  # read from the cache
    pairs: int  # of a row and a slot that it attends to

    @classmethod
    def of(cls, segments: Iterable[tuple[int, int]]) -> "PassShape":
        """From each segment's number of rows and the number of slots before them."""
        rows = slots = pairs = 0
        for count, context in segments:
            rows += count
            slots += context
            pairs += count * (context + count // 2)
        return cls(rows, slots, pairs)

    @classmethod
    def of_segments(cls, segments: Iterable[Segment]) -> "PassShape":
        return cls.of([(len(segment.tokens), segment.first_slot) for segment in segments])


class Batch:
    """The segments' rows, end to end."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.cache_slots: list[int] = []
        self.logit_rows: list[int] = []
        for segment in segments:
            if segment.end_slot > len(segment.blocks) * BLOCK_SLOTS:
                raise ValueError("a segment runs past its blocks")
            self.tokens += segment.tokens
            self.positions += segment.positions()
            self.cache_slots += [
                cache_slot(segment.blocks, slot) for slot in range(segment.first_slot, segment.end_slot)
            ]
            self.logit_rows += range(len(self.tokens) - segment.num_logits, len(self.tokens))
