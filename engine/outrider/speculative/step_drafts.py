"""One step's draft trees from all drafters, as they are put on the device and joined for verification."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from outrider.core.batch import BatchShape, Ints
from outrider.speculation_params import MAX_TREE_NODES
from outrider.speculative.drafters.base import DraftJob, DraftOutput
from outrider.speculative.drafters.host_trees import HostTrees
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.forecast import MAX_DEPTH
from outrider.speculative.goodput.policy import StepPolicy
from outrider.step.kernels import Mark, StepKernels, as_ints
from outrider.step.trees import Kind, OfferedTrees, Quota, TreeBatch
from outrider.tree import ROOT, TokenTree

_MAX_OFFERED_NODES = 256  # of one tree from the host


class DraftingSpan(NamedTuple):
    num_requests: int
    passes: Sequence[BatchShape]
    start: Mark
    end: Mark


class _Part(NamedTuple):
    drafter: int
    trees: TreeBatch


class _Spare(NamedTuple):
    drafter: str
    first_column: int
    trees: dict[str, tuple[int, int]]  # by request id: its index in the step, and the size of its tree


class StepDrafts:
    def __init__(self, controller: Controller, policy: StepPolicy, kernels: StepKernels, vocab_size: int) -> None:
        self.policy = policy
        self.asked: list[str] = []
        self.drafting: dict[str, DraftingSpan] = {}  # for each drafter that answered
        self._controller, self._kernels, self._vocab_size = controller, kernels, vocab_size
        self._parts: list[_Part] = []
        self._offered: TreeBatch | None = None  # the first parts, joined
        self._num_offered = 0
        self._is_whole = False  # whether the latest trees from the host have a row for each request, in order
        self._max_nodes = np.zeros(len(policy.rows), np.int64)  # a bound on each request's nodes, spare ones aside
        self._num_spare = np.zeros(len(policy.rows), np.int64)
        self._spares: list[_Spare] = []

    def add(
        self, name: str, jobs: Sequence[DraftJob], output: DraftOutput, started: Mark, *, is_modelled: bool
    ) -> Ints:
        """Returns the indices of the requests that got a tree."""
        number, indices = self._controller.numbers[name], as_ints(output.indices)
        if host := output.arrays or _as_arrays(jobs, output.trees):
            indices = self._upload(number, host, Kind.MODELLED if is_modelled else Kind.LOOKED_UP)
        for trees in output.batches:
            if trees.width:
                self._parts.append(_Part(number, trees))
        if output.batches:
            self._max_nodes[indices] += max(trees.width for trees in output.batches)
        self.drafting[name] = DraftingSpan(len(jobs), output.passes, started, self._kernels.mark())
        return indices

    def add_spare(self, name: str, jobs: Sequence[DraftJob], trees: Mapping[str, TokenTree]) -> None:
        if host := _as_arrays(jobs, trees):
            first_column = sum(part.trees.width for part in self._parts)
            self._upload(self._controller.numbers[name], host, Kind.SPARE)
            sizes = {job.request_id: (job.index, len(trees[job.request_id])) for job in jobs if job.request_id in trees}
            self._spares.append(_Spare(name, first_column, sizes))

    def offered(self) -> TreeBatch | None:
        """Returns the trees so far, joined."""
        if len(self._parts) == 1 and self._is_whole:
            return self._parts[0].trees
        if self._num_offered < len(self._parts):
            self._offered, self._num_offered = self.join(), len(self._parts)
        return self._offered

    def join(self) -> TreeBatch:
        return self._kernels.join_trees([part.trees for part in self._parts], len(self.policy.rows))

    def drafter_by_column(self) -> Ints:
        return np.repeat(as_ints([part.drafter for part in self._parts]), [part.trees.width for part in self._parts])

    def budget(self) -> tuple[Quota, Ints, Ints]:
        """Returns the target's quota, and for each request the most nodes that it may get and their greatest depth."""
        policy = self.policy
        nodes = np.minimum(self._max_nodes, np.where(policy.is_adaptive, MAX_TREE_NODES, policy.fixed_nodes))
        num_adaptive = int(nodes @ policy.is_adaptive)
        num_fixed, num_spare = sum(nodes.tolist()) - num_adaptive, sum(self._num_spare.tolist())
        quota = policy.budget.quota(num_fixed, num_spare, num_adaptive, self._controller.idle_seconds)
        nodes = np.where(policy.is_adaptive, np.minimum(nodes, quota.count), nodes)
        return quota, nodes + self._num_spare, np.where(policy.is_adaptive, MAX_DEPTH, MAX_TREE_NODES)

    def read_predictions(self, predictions: Ints, places: Ints) -> dict[str, dict[str, list[int | None]]]:
        """Returns, by drafter and request id, the target's token after each spare node."""

        def read(index: int, columns: slice) -> list[int | None]:
            nodes = zip(predictions[index, columns].tolist(), places[index, columns], strict=True)
            return [token if place else None for token, place in nodes]

        return {
            drafter: {key: read(index, slice(first, first + size)) for key, (index, size) in trees.items()}
            for drafter, first, trees in self._spares
        }

    def _upload(self, number: int, host: HostTrees, kind: Kind) -> Ints:
        if np.count_nonzero(host.sizes) < len(host.sizes):
            host = host.take(host.sizes > 0)
        if not len(host.sizes):
            return host.indices
        if host.tokens.shape[1] > _MAX_OFFERED_NODES:
            host = HostTrees(
                *host[:2], host.sizes.clip(max=_MAX_OFFERED_NODES), *(a[:, :_MAX_OFFERED_NODES] for a in host[3:])
            )
        host.check(self._vocab_size)
        policy, acceptance, is_node = self.policy, self._controller.acceptance, host.is_node
        rows, is_adaptive = policy.rows[host.indices], policy.is_adaptive[host.indices]
        probabilities = acceptance.probabilities(number, rows, host.confidences) * is_node
        if kind is Kind.SPARE:
            self._num_spare[host.indices] += host.sizes
            kinds = is_node * int(kind)
        else:
            self._max_nodes[host.indices] += host.sizes
            kinds = is_node * np.where(is_adaptive, int(kind), int(Kind.FIXED))[:, None]
            covered = (probabilities * (host.parents == ROOT)).sum(1)
            policy.record_coverage(host.indices, covered, is_modelled=kind is Kind.MODELLED)
        trusts = acceptance.trusts(number, rows, probabilities)
        offered = OfferedTrees(
            host.indices,
            rows,
            host.num_known,
            kinds,
            host.tokens,
            host.parents,
            host.confidences,
            probabilities,
            trusts,
        )
        max_depth = MAX_DEPTH if not policy.fixed_shapes or is_adaptive.all() else MAX_TREE_NODES
        self._is_whole = host.indices.tolist() == list(range(len(policy.rows)))
        self._parts.append(_Part(number, self._kernels.upload_trees(offered, max_depth)))
        return host.indices


def _as_arrays(jobs: Sequence[DraftJob], trees: Mapping[str, TokenTree]) -> HostTrees | None:
    if not (jobs := [job for job in jobs if job.request_id in trees] if trees else []):
        return None
    own = [trees[job.request_id] for job in jobs]
    return HostTrees.of([job.index for job in jobs], [len(job.tokens) for job in jobs], own)
