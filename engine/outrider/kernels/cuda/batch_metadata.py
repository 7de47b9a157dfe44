"""A batch as one array of integers, which is all that a replayed graph can be told.

The array holds a column of `size` entries, one a token, for each of TOKEN_FIELDS. Then come attention's tiles, and the
ragged part that tiles point into: each sequence's blocks, and three numbers for each node of its tree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import ForwardBatch
from outrider.tree import ROOT

TOKEN_FIELDS = 5
TILE_FIELDS = 6  # queries, the first of them, the end slot, the tree's first slot, and offsets of blocks and nodes
TILE_QUERIES = 32


class TritonBatch(NamedTuple):
    """Views of the array, on the device."""

    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor
    entries: Tensor  # a tree node's index in a depth-first walk of its tree; -1 for other tokens
    logit_rows: Tensor
    tiles: Tensor
    ragged: Tensor

    @classmethod
    def view(cls, array: Tensor, size: int, group: int) -> "TritonBatch":
        lengths = [size] * TOKEN_FIELDS + [count_tiles(size, group) * TILE_FIELDS]
        return cls(*torch.split(array, [*lengths, len(array) - sum(lengths)]))


def count_tiles(size: int, group: int) -> int:
    """Returns the most tiles that `size` tokens can need, which is when each is a sequence of its own."""
    return size * -(-group // TILE_QUERIES)


def encode(batch: ForwardBatch, size: int, group: int, padding_slot: int) -> NDArray[np.int32]:
    """`group` query heads share a KV head. Padding tokens belong to no tile, and write to `padding_slot`."""
    entries: list[int] = []
    tiles: list[int] = []
    ragged: list[int] = []
    for sequence in batch.sequences:
        first_token, num_tokens, blocks_offset = len(entries), len(sequence.tokens), len(ragged)
        ragged += sequence.blocks
        walk = _walk(sequence.tree_parents)
        for first in range(0, num_tokens * group, TILE_QUERIES):
            count = min(TILE_QUERIES, num_tokens * group - first)
            end_slot = sequence.first_slot + (first + count - 1) // group + 1
            tiles += count, first_token * group + first, end_slot, sequence.tree_start, blocks_offset, len(ragged)
        for depth, entry, exit_ in walk:
            ragged += sequence.tree_start + depth, entry, exit_
        entries += ([-1] * num_tokens + [entry for _, entry, _ in walk])[-num_tokens:]

    header = np.zeros(size * TOKEN_FIELDS + count_tiles(size, group) * TILE_FIELDS, np.int32)
    columns = header[: size * TOKEN_FIELDS].reshape(TOKEN_FIELDS, size)
    columns[2] = padding_slot
    for column, values in zip(
        columns, (batch.tokens, batch.positions, batch.slot_mapping, entries, batch.logit_rows), strict=True
    ):
        column[: len(values)] = values
    header[columns.size : columns.size + len(tiles)] = tiles
    return np.concatenate([header, np.array([*ragged, 0], np.int32)])


def _walk(parents: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns each node's depth, and the range that it and its descendants take in a depth-first walk."""
    sizes = [1] * len(parents)
    for node in reversed(range(len(parents))):
        if parents[node] != ROOT:
            sizes[parents[node]] += sizes[node]
    walk: list[tuple[int, int, int]] = []
    next_entry = {ROOT: 0}
    for node, parent in enumerate(parents):
        entry = next_entry[parent]
        next_entry[parent], next_entry[node] = entry + sizes[node], entry + 1
        walk.append((0 if parent == ROOT else walk[parent][0] + 1, entry, entry + sizes[node]))
    return walk
