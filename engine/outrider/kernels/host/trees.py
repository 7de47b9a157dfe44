"""Re-roots, joins and merges the trees of a TreeBatch, all requests at once."""

from collections.abc import Sequence

import numpy as np

from outrider.core.batch import Floats, Ints
from outrider.step.trees import CLOSING_POWER, IntField, Kind, OfferedTrees, TreeBatch
from outrider.tree import ROOT

_ODD = np.array([0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85, 0x27BB2EE687B0B0FD], np.int64)


def hash_step(tokens: Ints, depths: Ints) -> Ints:
    """Returns what a node adds to its parent's key."""
    bits = tokens * _ODD[0] + depths * _ODD[1]
    mixed: Ints = (bits ^ (bits >> 29)) * _ODD[2]
    return mixed


def along_paths(operation: np.ufunc, values: Ints | Floats, parents: Ints) -> np.ndarray:
    """Combines each node's value with its ancestors'. Both arrays are flat. It doubles its reach in each round."""
    totals, above = np.append(values, operation.identity), np.append(parents, ROOT)  # the last entry is the root's
    while above.max() > ROOT:
        totals, above = operation(totals, totals[above]), above[above]
    return totals[:-1]


def find_nodes(is_node: np.ndarray, parents: Ints) -> tuple[Ints, Ints, Ints]:
    """Lists the nodes of [trees, columns] arrays. Returns their rows, their columns, and their parents in that list."""
    rows, columns = np.nonzero(is_node)
    numbers = np.full((len(is_node), is_node.shape[1] + 1), ROOT)
    numbers[rows, columns] = np.arange(len(rows))
    return rows, columns, numbers[rows, parents[rows, columns]]


def reroot(offered: OfferedTrees, later: Ints, lags: Ints, max_depth: int, trees: TreeBatch) -> None:
    """Fills empty `trees` with what is left of the offered ones after `lags` more tokens, which `later` holds."""
    rows, columns, parents = find_nodes(offered.kinds != int(Kind.NONE), offered.parents)
    tokens = offered.tokens[rows, columns]
    old_depths = along_paths(np.add, np.ones_like(tokens), parents)
    depths = old_depths - lags[rows]
    is_below = depths > 0
    is_kept = is_below & (depths <= max_depth)
    if lags.any():
        is_wrong = ~is_below & (tokens != later[rows, np.minimum(old_depths, later.shape[1]) - 1])
        is_kept &= along_paths(np.add, is_wrong.astype(np.int64), parents) == 0
        parents = np.where(depths > 1, parents, ROOT)
    keys = along_paths(np.add, hash_step(tokens, depths), parents)[is_kept]
    paths = along_paths(np.multiply, offered.probabilities[rows, columns], parents)[is_kept]
    where = rows[is_kept], columns[is_kept]
    trees.kinds[where], trees.tokens[where] = offered.kinds[where], tokens[is_kept]
    trees.parents[where] = np.where(depths[is_kept] > 1, offered.parents[where], ROOT)
    trees.depths[where], trees.keys[where] = depths[is_kept], keys
    trees.confidences[where], trees.probabilities[where] = offered.confidences[where], offered.probabilities[where]
    trees.path_probabilities[where] = trees.priorities[where] = paths
    trees.trusts[where] = offered.trusts[where]
    trees.sizes[:] = trees.width = offered.kinds.shape[1]
    trees.max_depth = min(max_depth, trees.width)


def join(parts: Sequence[TreeBatch], joined: TreeBatch) -> None:
    first = 0
    for part in parts:
        columns, parents = slice(first, first + part.width), part.parents[:, : part.width]
        joined.ints[: IntField.PLACE, part.indices, columns] = part.ints[: IntField.PLACE, :, : part.width]
        joined.floats[:, part.indices, columns] = part.floats[:, :, : part.width]
        joined.parents[part.indices, columns] = np.where(parents == ROOT, ROOT, parents + first)
        join_draft_probs(part, joined, first)
        first += part.width
        joined.max_depth = max(joined.max_depth, part.max_depth)
    joined.sizes[:] = joined.width = first


def join_draft_probs(part: TreeBatch, joined: TreeBatch, first: int) -> None:
    for index, by_node in part.draft_probs.items():
        joined.draft_probs[index] = {ROOT if node == ROOT else node + first: probs for node, probs in by_node.items()}


def openness(offered: TreeBatch, indices: Ints, keys: Ints) -> Floats:
    """Returns, for the nodes of these requests and keys, the chance that a model can add to their children."""
    parent_keys = offered.keys - hash_step(offered.tokens, offered.depths)
    looked_up = offered.probabilities * (offered.kinds == int(Kind.LOOKED_UP))
    covered: Floats = (looked_up[indices] * (parent_keys[indices] == keys[:, None])).sum(1)
    chances: Floats = 1 - np.minimum(covered, 1) ** CLOSING_POWER
    return chances


def merge(trees: TreeBatch) -> None:
    """Sets the path probabilities as `StepKernels.select_nodes` describes, and points parents at the merged nodes."""
    kinds = trees.kinds
    is_node = ((kinds == int(Kind.LOOKED_UP)) | (kinds == int(Kind.MODELLED))) & (trees.path_probabilities > 0)
    rows, columns = is_node.nonzero()
    keys, is_modelled = trees.keys[rows, columns] + rows * _ODD[3], kinds[rows, columns] == int(Kind.MODELLED)
    if np.count_nonzero(is_modelled) == len(keys) == len(set(keys.tolist())):
        return  # no node is equal to another, or is judged against a model
    parents = find_nodes(is_node, trees.parents)[2]
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    firsts = firsts[groups]  # for each node, the one that stands for it
    parents = np.where(parents == ROOT, ROOT, firsts[parents])
    own = trees.probabilities[rows, columns]

    modelled = np.zeros(len(own))
    np.maximum.at(modelled, firsts, own * is_modelled)
    modelled = modelled[firsts]
    families = np.where(parents == ROOT, len(own) + rows, parents)
    rival = np.minimum(np.bincount(families, own * is_modelled)[families], 1)
    # Against a model's other tokens, a lookup claims its chance given that not both are right.
    excess = np.maximum(np.where(modelled > 0, own - modelled, own * (1 - rival) / (1 - own * rival)), 0)
    is_judged = ~is_modelled & (rival > 0)
    trees.modelled[rows, columns], trees.excesses[rows, columns] = modelled * is_judged, excess * is_judged

    merged = np.zeros(len(own))
    np.maximum.at(merged, firsts, np.where(is_judged, modelled + excess * trees.trusts[rows, columns], own))
    trees.path_probabilities[rows, columns] = along_paths(np.multiply, merged, parents)
    trees.parents[rows, columns] = np.where(parents == ROOT, ROOT, columns[parents])
