"""The trees that one set of weights drafts in a step, while they grow on the device a level at a time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from math import ceil
from operator import mul

import numpy as np

from outrider.core.batch import Array, Ints
from outrider.speculation_params import count_nodes
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.goodput.plan import DraftPlan
from outrider.step.kernels import StepKernels, as_ints
from outrider.step.records import PackedBatch, Sequences
from outrider.step.trees import Growth, Kind, OfferedTrees, Quota, TreeBatch

MAX_ROOM = 64  # the nodes of one adaptive tree that may get children
_COLUMNS_PER_NODE = 3  # for the children of each of those, on average
_MIN_ROOM = 8


def count_room(plan: DraftPlan, max_room: int = MAX_ROOM) -> int:
    """Returns how many nodes of one adaptive tree may get children: a few times its share of the plan's."""
    total = sum(plan.level_sizes)
    return min(max_room, total, max(_MIN_ROOM, ceil(3 * total / len(plan.means))))


def count_fixed_room(job: DraftJob) -> int:
    return count_nodes(job.shape[:-1])


class GrowingTrees:
    def __init__(
        self,
        kernels: StepKernels,
        jobs: Sequence[DraftJob],
        plan: DraftPlan,
        *,
        offsets: Ints,
        limits: Ints,
        max_depths: Ints,
        rooms: Ints,
        offered: TreeBatch | None = None,
        seeds: OfferedTrees | None = None,
    ) -> None:
        """`offsets` and `limits` are those of Sequences. The trees start from `seeds`, which has a row for each job."""
        self._kernels, self._plan, self._offered = kernels, plan, offered
        indices, rows, max_lengths = as_ints([(job.index, job.row, job.max_length) for job in jobs]).T.copy()
        self.sequences = kernels.upload(Sequences(indices, rows, offsets, limits, limits * 0, max_lengths - offsets))

        shapes = [job.shape for job in jobs]
        depths, first_widths, max_room = list(map(len, shapes)), [shape[0] for shape in shapes], max(rooms.tolist())
        kinds, num_depths = np.full(len(jobs), int(Kind.MODELLED)), max(depths) + 1
        is_open = np.arange(num_depths) < np.minimum(depths, max_depths)[:, None]
        widths = is_open * as_ints(first_widths)[:, None]
        self._fixed_sizes = [0] * num_depths  # for each level, the nodes of the fixed shapes
        num_columns = max(first_widths) + _COLUMNS_PER_NODE * max_room
        for place, job in enumerate(jobs):
            if job.speculation.shape is not None:
                kinds[place], widths[place, : len(job.shape)] = Kind.FIXED, job.shape * is_open[place, : len(job.shape)]
                for level, size in enumerate(accumulate(job.shape[:-1], mul)):
                    self._fixed_sizes[level] += size
                num_columns = max(num_columns, count_nodes(job.shape))
        self._growth = kernels.upload(Growth(kinds, widths, rooms, plan.probabilities))

        self.cached = kernels.create_cached(len(jobs), max_room)
        if seeds is None:
            self.trees = kernels.create_trees(self.sequences.device.indices, num_columns)
        else:
            self.trees = kernels.upload_trees(seeds, num_depths - 2, num_columns + seeds.kinds.shape[1])

    def quotas(self) -> Iterator[Quota]:
        """Yields one for each level that is planned."""
        fixed_sizes = self._fixed_sizes
        for level in count():
            quota = self._plan.quota(level, fixed_sizes[level] if level < len(fixed_sizes) else 0)
            if not quota.num_fixed + quota.count:
                return
            yield quota

    def choose_frontier(self, quota: Quota, min_depth: int = 1) -> bool:
        """Returns False if the host knows that no node was chosen."""
        self._kernels.choose_frontier(self.trees, self.cached, self._growth, quota, min_depth)
        return self.cached.num_new > 0

    def grow(
        self, packed: PackedBatch, logits: Array, vocabulary: Array | None, *, shares_logits: bool = False
    ) -> None:
        self._kernels.grow(
            self.trees,
            self.cached,
            self.sequences,
            self._growth,
            packed,
            logits,
            min_path_probability=self._plan.min_path_probability,
            offered=self._offered,
            vocabulary=vocabulary,
            shares_logits=shares_logits,
        )
