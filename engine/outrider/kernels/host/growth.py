"""Appends a draft pass's proposals to the trees."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider.core.batch import Ints
from outrider.kernels.host.batches import spread
from outrider.kernels.host.trees import hash_step, openness
from outrider.step.trees import CONFIDENCE_EDGES, Growth, Kind, TreeBatch
from outrider.tree import ROOT


class Proposal(NamedTuple):
    """The children for one node, best first."""

    tree: int
    parent: int  # a column, or ROOT
    tokens: list[int]
    confidences: list[float]
    ends_reply: list[bool]


def append_children(
    trees: TreeBatch,
    growth: Growth,
    proposals: Sequence[Proposal],
    min_path_probability: float,
    offered: TreeBatch | None,
) -> None:
    """`proposals` are in the order of their trees."""
    owners, ranks = spread(np.array([len(proposal.tokens) for proposal in proposals], np.int64))
    rows, parents = np.array([proposal[:2] for proposal in proposals], np.int64).reshape(-1, 2)[owners].T
    tokens = np.array([token for proposal in proposals for token in proposal.tokens], np.int64)
    confidences = np.array([confidence for proposal in proposals for confidence in proposal.confidences])
    ends_reply = np.array([ends for proposal in proposals for ends in proposal.ends_reply], bool)

    is_deep, kinds = parents != ROOT, growth.kinds[rows]
    depths: Ints = trees.depths[rows, parents] * is_deep + 1
    keys = trees.keys[rows, parents] * is_deep + hash_step(tokens, depths)
    probabilities = growth.probabilities[rows, CONFIDENCE_EDGES.searchsorted(confidences, "right")]
    paths = probabilities * np.where(is_deep, trees.path_probabilities[rows, parents], 1)
    is_fixed, is_likely = kinds == Kind.FIXED, paths >= min_path_probability
    is_new = (trees.keys[rows, : trees.width] != keys[:, None]).all(1)
    priorities = paths * is_likely * ~ends_reply
    if offered:
        priorities *= openness(offered, trees.indices[rows], keys)
    priorities = np.where(is_fixed, 1, priorities) * (growth.widths[rows, depths] > 0)

    kept = np.flatnonzero(is_fixed | (is_new & (is_likely | ~is_deep | (ranks == 0))))
    counts = np.bincount(rows[kept], minlength=len(trees.sizes))
    columns = trees.sizes[rows[kept]] + spread(counts)[1]
    fits = columns < trees.ints.shape[2]
    kept, columns = kept[fits], columns[fits]
    trees.ints[:5, rows[kept], columns] = np.array([kinds, tokens, parents, depths, keys])[:, kept]
    trees.floats[:4, rows[kept], columns] = np.array([confidences, probabilities, paths, priorities])[:, kept]
    trees.sizes = np.minimum(trees.sizes + counts, trees.ints.shape[2])
    trees.width, trees.max_depth = int(trees.sizes.max()), int(depths.max(initial=trees.max_depth))
