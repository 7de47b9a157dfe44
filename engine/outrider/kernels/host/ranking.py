"""Chooses the nodes of a forward pass among those of all requests."""

import numpy as np

from outrider.core.batch import Floats, Ints
from outrider.step.trees import CachedTrees, Kind, Quota, TreeBatch, expected_surplus
from outrider.tree import ROOT


def place_best(trees: TreeBatch, cached: CachedTrees, scores: Floats, rooms: Ints, quota: Quota) -> None:
    """Appends the nodes of highest score to `cached`. `scores` is [trees, width], and 0 where a node cannot be chosen.

    A parent's score must be above its children's. FIXED nodes come before all others, and SPARE ones get the room left.
    """
    kinds = trees.kinds[:, : trees.width]
    is_fixed, is_spare = (kinds == Kind.FIXED) & (scores > 0), (kinds == Kind.SPARE) & (scores > 0)
    is_chosen = is_fixed & (is_fixed.cumsum(1) <= rooms[:, None])
    scores = scores * (kinds < Kind.FIXED)
    if trees.width > rooms.min():
        scores *= np.argsort(np.argsort(-scores, 1, kind="stable"), 1) < rooms[:, None]
    rows, columns = np.nonzero(scores)
    gains = scores[rows, columns]
    if quota.prices and quota.prices.means is not None:
        gains = expected_surplus(gains, quota.prices.means[rows], quota.prices.node)
    order = np.argsort(-gains, kind="stable")[: quota.count]
    if quota.prices:
        costs = quota.prices.batch[: len(order) + 1]
        order = order[: int((np.append(0, gains[order].cumsum()) - costs).argmax())]
    is_chosen[rows[order], columns[order]] = True
    if is_spare.any():
        is_chosen |= is_spare & (is_spare.cumsum(1) <= (rooms - is_chosen.sum(1))[:, None])

    rows, columns = np.nonzero(is_chosen)
    places = cached.ends[rows] + is_chosen.cumsum(1)[rows, columns]
    trees.places[rows, columns] = places
    parents = trees.parents[rows, columns]
    cached_parents = np.where(parents == ROOT, ROOT, trees.places[rows, parents] - 1)
    cached.nodes[:, rows, places - 1] = (
        trees.tokens[rows, columns],
        cached_parents,
        trees.depths[rows, columns],
        columns,
    )
    cached.starts, cached.ends, cached.num_new = cached.ends, cached.ends + is_chosen.sum(1), len(rows)
