"""Chooses the nodes of a forward pass among those of all requests."""

import numpy as np

from outrider.core.batch import Floats, Ints
from outrider.step.trees import CachedTrees, Kind, Quota, TreeBatch, expected_surplus
from outrider.tree import ROOT


def _price_children(trees: TreeBatch, prices: Floats, count: int) -> Floats:
    """A child takes a new token of the target's batch or displaces a chosen node, whichever costs less."""
    ranked = np.sort(trees.path_probabilities[:, : trees.width], axis=None)[::-1][: len(prices)]
    num_verified = int(np.count_nonzero(ranked > prices[: len(ranked)]))
    options = np.concatenate((prices[num_verified : num_verified + count], ranked[:num_verified], np.ones(count)))
    return np.sort(options)[:count]


def _choose_adaptive(trees: TreeBatch, scores: Floats, rooms: Ints, quota: Quota) -> tuple[Ints, Ints]:
    """Returns the rows and columns of the best nodes, best first."""
    if trees.width > min(rooms.tolist()):
        scores = scores * ((-scores).argsort(1, kind="stable").argsort(1) < rooms[:, None])
    rows, columns = scores.nonzero()
    gains = scores[rows, columns]
    order = (-gains).argsort(kind="stable")[: quota.count]
    if quota.prices and len(order):
        gains = gains[order]
        if quota.prices.nodes is not None and quota.prices.means is not None:
            node_prices = _price_children(trees, quota.prices.nodes, len(order))
            gains = expected_surplus(gains, quota.prices.means[rows[order]], node_prices)
        net = gains.cumsum() - quota.prices.batch[1 : len(order) + 1]
        best = int(net.argmax())
        order = order[: best + 1 if net[best] > 0 else 0]
    return rows[order], columns[order]


def place_best(trees: TreeBatch, cached: CachedTrees, scores: Floats, rooms: Ints, quota: Quota) -> None:
    """Appends the nodes of highest score to `cached`. `scores` is [trees, width], and 0 where a node cannot be chosen.

    A parent's score must be above its children's. FIXED nodes come before all others, and SPARE ones get the room left.
    """
    kinds = trees.kinds[:, : trees.width]
    is_adaptive, is_chosen = kinds < int(Kind.FIXED), np.zeros(scores.shape, bool)
    is_chosen[_choose_adaptive(trees, scores * is_adaptive, rooms, quota)] = True
    if np.count_nonzero(is_adaptive) < is_adaptive.size:
        is_fixed, is_spare = (kinds == int(Kind.FIXED)) & (scores > 0), (kinds == int(Kind.SPARE)) & (scores > 0)
        is_chosen |= is_fixed & (is_fixed.cumsum(1) <= rooms[:, None])
        is_chosen |= is_spare & (is_spare.cumsum(1) <= (rooms - is_chosen.sum(1))[:, None])

    rows, columns = is_chosen.nonzero()
    cached.starts, cached.num_new = cached.ends, len(rows)
    if not len(rows):
        return
    ends = cached.ends[:, None] + is_chosen.cumsum(1)
    trees.places[rows, columns] = places = ends[rows, columns]
    parents = trees.parents[rows, columns]
    cached_parents = np.where(parents == ROOT, ROOT, trees.places[rows, parents] - 1)
    cached.nodes[:, rows, places - 1] = (
        trees.tokens[rows, columns],
        cached_parents,
        trees.depths[rows, columns],
        columns,
    )
    cached.ends = ends[:, -1]
