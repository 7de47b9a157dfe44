"""NumPy's step kernels, acting as a GPU's do. The host gets only bounds on the counts, and no result until it waits."""

import numpy as np

from outrider.kernels.cuda.backend import GRAPH_SIZES
from outrider.kernels.host.step import HostStepKernels

NOT_YET = -(10**9)


class QueuedKernels(HostStepKernels):
    is_asynchronous, padded_sizes = True, GRAPH_SIZES

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.num_waits, self._num_marks, self._downloads = 0, 0, []

    def mark(self):
        self._num_marks += 1
        return self._num_marks, self.finish_time()

    def finish_time(self):
        return self._clock()

    def wait(self, mark):
        self.num_waits += 1
        while self._downloads and self._downloads[0][0] < mark[0]:
            _, copy, values = self._downloads.pop(0)
            copy[...] = values

    def seconds_between(self, start, end):
        return end[1] - start[1]

    def download(self, *arrays):
        copies = [np.full_like(array, NOT_YET) for array in arrays]
        self._downloads += [(self._num_marks, *pair) for pair in zip(copies, super().download(*arrays), strict=True)]
        return copies

    def choose_frontier(self, trees, cached, growth, quota, min_depth=1):
        assert quota.prices is None
        super().choose_frontier(trees, cached, growth, quota, min_depth)
        cached.num_new = _bound(trees, cached, quota)

    def grow(self, trees, *arguments, **options):
        max_depth = trees.max_depth + 1
        super().grow(trees, *arguments, **options)
        trees.width, trees.max_depth = trees.ints.shape[2], max_depth

    def select_nodes(self, trees, rooms, max_depths, rows, quota):
        assert quota.prices is None
        cached = super().select_nodes(trees, rooms, max_depths, rows, quota)
        cached.num_new = _bound(trees, cached, quota)
        return cached

    def pack(self, tables, sequences, cached, bound, **options):
        packed = super().pack(tables, sequences, cached, bound, **options)
        assert len(packed.batch.tokens) <= bound.num_tokens
        self.true_shape = packed.batch.shape._replace(num_tokens=bound.num_tokens)
        packed.batch = packed.batch._replace(shape=bound)
        return packed


def _bound(trees, cached, quota):
    _, num_trees, max_nodes = cached.nodes.shape
    return min(quota.num_fixed + quota.count, num_trees * min(max_nodes, trees.width))
