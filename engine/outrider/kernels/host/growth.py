"""Appends a draft pass's proposals to the trees."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider.core.batch import Ints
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
    children = [
        (proposal.tree, proposal.parent, rank, token, not ends_reply)
        for proposal in proposals
        for rank, (token, ends_reply) in enumerate(zip(proposal.tokens, proposal.ends_reply, strict=True))
    ]
    rows, parents, ranks, tokens, goes_on = np.array(children, np.int64).reshape(-1, 5).T
    confidences = np.array([confidence for proposal in proposals for confidence in proposal.confidences])

    is_deep, kinds = parents != ROOT, growth.kinds[rows]
    depths: Ints = trees.depths[rows, parents] * is_deep + 1
    keys = trees.keys[rows, parents] * is_deep + hash_step(tokens, depths)
    probabilities = growth.probabilities[rows, CONFIDENCE_EDGES.searchsorted(confidences, "right")]
    paths = probabilities * np.where(is_deep, trees.path_probabilities[rows, parents], 1)
    is_fixed, is_likely = kinds == int(Kind.FIXED), paths >= min_path_probability
    is_new = (trees.keys[rows, : trees.width] != keys[:, None]).all(1)
    priorities = paths * is_likely * goes_on
    if offered:
        priorities *= openness(offered, trees.indices[rows], keys)
    priorities = np.where(is_fixed, 1, priorities) * (growth.widths[rows, depths] > 0)

    kept = (is_fixed | (is_new & (is_likely | ~is_deep | (ranks == 0)))).nonzero()[0]
    rows = rows[kept]
    columns = trees.sizes[rows] + np.arange(len(rows)) - rows.searchsorted(rows)
    fits = columns < trees.ints.shape[2]
    kept, rows, columns = kept[fits], rows[fits], columns[fits]
    trees.ints[:5, rows, columns] = np.array([kinds, tokens, parents, depths, keys]).take(kept, 1)
    trees.floats[:4, rows, columns] = np.array([confidences, probabilities, paths, priorities]).take(kept, 1)
    trees.sizes = trees.sizes + np.bincount(rows, minlength=len(trees.sizes))
    trees.width, trees.max_depth = max(trees.sizes.tolist()), max([trees.max_depth, *depths.tolist()])
