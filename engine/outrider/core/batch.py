"""One forward pass: the arrays that kernels read, and a plain record from which the host can build them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from outrider.core.block_manager import BLOCK_SIZE
from outrider.tree import ROOT

Array: TypeAlias = Any  # in the back end's own form: a tensor on its device for Triton, and NumPy's for the others
# NumPy's stubs lose the element type in most arithmetic, so these two tell it only to the reader.
Ints: TypeAlias = NDArray[Any]  # of int64
Floats: TypeAlias = NDArray[Any]

PADDING = -1  # as a cache slot: nothing is read or written


class BatchShape(NamedTuple):
    """What the time of a forward pass depends on."""

    num_tokens: int
    num_slots: int  # read from the cache
    num_pairs: int  # of a token and a slot that it attends to

    @classmethod
    def of_arrays(cls, counts: Ints, contexts: Ints) -> "BatchShape":
        """Takes each sequence's number of batch tokens, and the number of slots before them."""
        return cls(sum(counts.tolist()), int(contexts.dot(counts > 0)), int(counts.dot(contexts + counts // 2)))


class SequenceField(IntEnum):
    """The columns of `ForwardBatch.sequences`. A slot is an index into the sequence's own part of the cache."""

    FIRST_TOKEN = 0
    NUM_TOKENS = 1  # it may be 0
    FIRST_SLOT = 2  # of its first token; the slots before it are in the cache already
    # The slots from here on hold tree nodes, some perhaps from earlier passes. A node sees the slots before the tree,
    # its ancestors and itself, and its position follows its parent's.
    TREE_START = 3
    TABLE_ROW = 4  # its row of the block tables


@dataclass(frozen=True, slots=True)
class SequenceInput:
    """One sequence's tokens in a forward pass that the host describes, such as the profiler's."""

    tokens: Sequence[int]
    first_slot: int
    blocks: Sequence[int]
    num_logits: int  # how many of the last tokens need logits
    tree_parents: Sequence[int] = field(default=())  # of the nodes in its last slots
    adapter: int = 0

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


class ForwardBatch(NamedTuple):
    """The sequences' tokens, end to end. Every array holds 64-bit integers.

    On a GPU the host knows only bounds on the counts, so `tokens` and `logit_rows` may end in padding. A padding token
    is 0, at position 0, in the slot PADDING, and belongs to no sequence. A padding logit row is 0.
    """

    tokens: Array  # [tokens]
    positions: Array  # [tokens]
    slot_mapping: Array  # [tokens]: indices into the whole cache
    logit_rows: Array  # [logits]: the indices of the tokens that need logits
    sequences: Array  # [sequences, SequenceField]
    parents: Array  # [sequences, most nodes]: of each sequence's tree nodes, in the order of their slots
    block_tables: Array  # [rows, most blocks]
    max_slots: int  # no sequence is longer
    shape: BatchShape
    adapters: Array | None = None  # [sequences]: each one's LoRA adapter, where 0 is the base model. None is all 0.

    @classmethod
    def of(cls, sequences: Sequence[SequenceInput]) -> "ForwardBatch":
        """Returns NumPy arrays."""
        table = np.zeros((len(sequences), len(SequenceField)), np.int64)
        parents = np.zeros((len(sequences), max([1, *(len(each.tree_parents) for each in sequences)])), np.int64)
        block_tables = np.zeros((len(sequences), max([1, *(len(each.blocks) for each in sequences)])), np.int64)
        tokens: list[int] = []
        positions: list[int] = []
        slot_mapping: list[int] = []
        logit_rows: list[int] = []
        for row, sequence in enumerate(sequences):
            if sequence.end_slot > len(sequence.blocks) * BLOCK_SIZE:
                raise ValueError("a sequence runs past its blocks")
            table[row] = len(tokens), len(sequence.tokens), sequence.first_slot, sequence.tree_start, row
            parents[row, : len(sequence.tree_parents)] = sequence.tree_parents
            block_tables[row, : len(sequence.blocks)] = sequence.blocks
            tokens += sequence.tokens
            positions += sequence.positions()
            slot_mapping += find_slots(block_tables, row, np.arange(sequence.first_slot, sequence.end_slot)).tolist()
            logit_rows += range(len(tokens) - sequence.num_logits, len(tokens))
        adapters = np.array([sequence.adapter for sequence in sequences], np.int64)
        return cls(
            np.array(tokens, np.int64),
            np.array(positions, np.int64),
            np.array(slot_mapping, np.int64),
            np.array(logit_rows, np.int64),
            table,
            parents,
            block_tables,
            max((sequence.end_slot for sequence in sequences), default=0),
            BatchShape.of_arrays(table[:, SequenceField.NUM_TOKENS], table[:, SequenceField.FIRST_SLOT]),
            adapters if adapters.any() else None,
        )

    def list_token_adapters(self) -> Ints | None:
        """Returns [tokens], for a batch of NumPy's arrays."""
        return None if self.adapters is None else self.adapters.repeat(self.sequences[:, SequenceField.NUM_TOKENS])


def pad_size(padded_sizes: Sequence[int], num_tokens: int) -> int:
    """Returns how many batch tokens a pass of so many runs with. Beyond the largest size, nothing is padded."""
    index = bisect_left(padded_sizes, num_tokens)
    return padded_sizes[index] if index < len(padded_sizes) else num_tokens


def find_slots(block_tables: Ints, rows: Ints | int, slots: Ints) -> Ints:
    """Returns the indices in the whole cache of these slots of these rows' sequences."""
    found: Ints = block_tables[rows, slots // BLOCK_SIZE] * BLOCK_SIZE + slots % BLOCK_SIZE
    return found
