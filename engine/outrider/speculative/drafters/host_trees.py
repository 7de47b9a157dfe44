"""Trees as NumPy arrays on the host: the form in which they are uploaded, and in which a draft replica sends them."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from outrider.core.batch import Floats, Ints
from outrider.tree import ROOT, TokenTree


class HostTrees(NamedTuple):
    indices: Ints  # [trees]: each request's index in the step
    num_known: Ints  # [trees]: how many of its tokens the tree follows
    sizes: Ints  # [trees]
    tokens: Ints  # [trees, columns], as are the rest
    parents: Ints
    confidences: Floats

    @classmethod
    def of(cls, indices: Sequence[int], num_known: Sequence[int], trees: Sequence[TokenTree]) -> "HostTrees":
        sizes = np.array(counts := [len(tree.tokens) for tree in trees], np.int64)
        is_node, count = np.arange(max(counts)) < sizes[:, None], sum(counts)
        (tokens, parents), confidences = np.zeros((2, *is_node.shape), np.int64), np.zeros(is_node.shape)
        tokens[is_node] = np.fromiter(chain.from_iterable([tree.tokens for tree in trees]), np.int64, count)
        parents[is_node] = np.fromiter(chain.from_iterable([tree.parents for tree in trees]), np.int64, count)
        confidences[is_node] = np.fromiter(chain.from_iterable([tree.confidences for tree in trees]), float, count)
        return cls(np.array(indices, np.int64), np.array(num_known, np.int64), sizes, tokens, parents, confidences)

    @classmethod
    def concatenate(cls, parts: Sequence["HostTrees"]) -> "HostTrees":
        if len(parts) == 1:
            return parts[0]
        width = max(part.tokens.shape[1] for part in parts)
        padded = [(*part[:3], *(np.pad(a, ((0, 0), (0, width - a.shape[1]))) for a in part[3:])) for part in parts]
        return cls(*map(np.concatenate, zip(*padded, strict=True)))

    @property
    def is_node(self) -> np.ndarray:
        is_node: np.ndarray = np.arange(self.tokens.shape[1]) < self.sizes[:, None]
        return is_node

    def take(self, trees: np.ndarray) -> "HostTrees":
        return HostTrees(*(array[trees] for array in self))

    def check(self, vocab_size: int) -> None:
        """A node that names no token or no earlier parent would make the device read outside its arrays."""
        is_sound = (self.tokens >= 0) & (self.tokens < vocab_size) & (self.confidences >= 0)
        is_sound &= (self.parents >= ROOT) & (self.parents < np.arange(self.tokens.shape[1]))
        if np.count_nonzero(self.is_node & ~is_sound):
            raise ValueError("a draft token is outside the vocabulary, or its parent or its confidence is impossible")

    def subtrees(self, paths: Ints, lengths: Ints, max_nodes: int) -> "HostTrees":
        """Returns what follows the first `lengths` tokens of each row of `paths`. A tree without that path is empty."""
        is_node, roots, is_found = self.is_node, np.full(len(paths), ROOT), np.ones(len(paths), bool)
        walking, depth = lengths.nonzero()[0], 0
        while len(walking):
            matches = is_node[walking] & (self.parents[walking] == roots[walking, None])
            matches &= self.tokens[walking] == paths[walking, depth, None]
            roots[walking], is_found[walking], depth = matches.argmax(1), matches.any(1), depth + 1
            walking = walking[is_found[walking] & (lengths[walking] > depth)]
        # Only a node in a later column than the new root can be below it. Each round finds one more level.
        rows, columns = (is_node & is_found[:, None] & (self.parents >= roots[:, None])).nonzero()
        parents, is_below = self.parents[rows, columns], np.zeros_like(is_node)
        joins = parents == roots[rows]
        while np.count_nonzero(joins):
            is_below[rows[joins], columns[joins]] = True
            rows, columns, parents = rows[~joins], columns[~joins], parents[~joins]
            joins = is_below[rows, parents]
        return self._replace(num_known=self.num_known + lengths).keep(is_below & (is_below.cumsum(1) <= max_nodes))

    def keep(self, is_kept: np.ndarray) -> "HostTrees":
        """Returns only these nodes, in the first columns. One whose parent is not among them hangs from the root."""
        (rows, columns), sizes = is_kept.nonzero(), np.count_nonzero(is_kept, 1)
        numbers = np.full((len(is_kept), is_kept.shape[1] + 1), ROOT)  # the last column is the root's
        numbers[rows, columns] = places = np.arange(len(rows)) - (sizes.cumsum() - sizes)[rows]
        shape = len(sizes), max(1, sizes.max())
        (tokens, parents), confidences = np.zeros((2, *shape), np.int64), np.zeros(shape)
        tokens[rows, places], confidences[rows, places] = self.tokens[rows, columns], self.confidences[rows, columns]
        parents[rows, places] = numbers[rows, self.parents[rows, columns]]
        return HostTrees(self.indices, self.num_known, sizes, tokens, parents, confidences)
