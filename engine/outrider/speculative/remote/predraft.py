"""Pre-drafting: drafts for the next step while the target verifies this one (PEARL, with Saguaro's several outcomes).

The draft simply goes on growing each tree, likeliest nodes first, for as long as the target's pass lasts. The tokens
that the pass emits are then a path in the larger tree, if all goes well, and what hangs below that path is the next
step's tree.
"""

from collections.abc import Sequence

import numpy as np

from outrider.core.batch import BatchShape, Ints
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.host_trees import HostTrees
from outrider.speculative.goodput.acceptance import UNCALIBRATED
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.forecast import MAX_DEPTH
from outrider.speculative.goodput.plan import DraftPlan
from outrider.step.kernels import as_ints
from outrider.step.trees import Kind, OfferedTrees

MAX_ROOM = 128  # the nodes of one tree that may get children, which bounds its share of the cache
MAX_CONTINUATION = 96  # the nodes that are kept of what follows a path
_MIN_CHANCE = 0.001


def plan_predraft(cost: CostModel, num_trees: int, context: int, seconds: float) -> DraftPlan | None:
    """Plans as many cheap passes as there is time for."""
    size = max(2 * num_trees, min(cost.max_cheap_tokens(), MAX_ROOM * num_trees // 4))
    num_passes = min(MAX_DEPTH, int(seconds / cost.predict(BatchShape(size, num_trees * context, size * context))))
    if not num_passes:
        return None
    # The first pass takes the nodes that the tree starts with.
    sizes = size, *[min(size, max(2, MAX_ROOM * 3 // 4 // num_passes) * num_trees)] * (num_passes - 1)
    return DraftPlan(np.tile(UNCALIBRATED, (num_trees, 1)), np.zeros(num_trees), sizes, _MIN_CHANCE)


def continue_trees(trees: HostTrees, request_ids: Sequence[str], jobs: Sequence[DraftJob]) -> HostTrees | None:
    """Returns what follows the jobs' present tokens in trees that were drafted earlier, for these requests."""
    places = {request_ids[index]: place for place, index in enumerate(trees.indices.tolist())}
    if not (jobs := [job for job in jobs if job.request_id in places]):
        return None
    trees = trees.take(as_ints([places[job.request_id] for job in jobs]))
    later = [
        job.tokens[start : start + MAX_DEPTH + 1] for job, start in zip(jobs, trees.num_known.tolist(), strict=True)
    ]
    lengths = as_ints(list(map(len, later)))
    paths = np.zeros((len(jobs), lengths.max()), np.int64)
    paths[np.arange(paths.shape[1]) < lengths[:, None]] = [token for tokens in later for token in tokens]
    return trees._replace(indices=as_ints([job.index for job in jobs])).subtrees(paths, lengths, MAX_CONTINUATION)


def seed_trees(parts: Sequence[HostTrees], jobs: Sequence[DraftJob]) -> OfferedTrees | None:
    """Returns a row for each job, from the last of the parts that has a tree for it."""
    if not parts:
        return None
    indices, rows, lengths = as_ints([(job.index, job.row, len(job.tokens)) for job in jobs]).T.copy()
    places: Ints = np.zeros(indices.max() + 1, np.int64)
    places[indices] = np.arange(len(jobs))
    shape = len(jobs), max(part.tokens.shape[1] for part in parts)
    (kinds, tokens, parents), confidences = np.zeros((3, *shape), np.int64), np.zeros(shape)
    for part in parts:
        where = places[part.indices], slice(part.tokens.shape[1])
        kinds[where[0]] = Kind.NONE
        kinds[where], tokens[where] = part.is_node * Kind.MODELLED, part.tokens
        parents[where], confidences[where] = part.parents, part.confidences
    probabilities = confidences.clip(max=UNCALIBRATED[-1])
    return OfferedTrees(indices, rows, lengths, kinds, tokens, parents, confidences, probabilities, confidences * 0)


def drop_request(
    trees: HostTrees, request_ids: Sequence[str], request_id: str
) -> tuple[HostTrees, Sequence[str]] | None:
    """Returns the trees without that request's, of whose text nothing may be left."""
    if request_id not in request_ids:
        return trees, request_ids
    others = trees.indices != request_ids.index(request_id)
    return (trees.take(others), request_ids) if others.any() else None
