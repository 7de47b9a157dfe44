"""The draft's end: one draft model that answers the calls of any number of targets. Use it from one thread."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from outrider.core.batch import Ints
from outrider.core.scope import owner_of
from outrider.names import MODEL
from outrider.outputs import BASE_VERSION
from outrider.speculative.drafters.autoregressive import Extension
from outrider.speculative.drafters.base import DraftContext, DraftJob
from outrider.speculative.drafters.host_trees import HostTrees
from outrider.speculative.drafters.model_drafter import ModelDrafter
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.plan import DraftPlan
from outrider.speculative.remote import predraft
from outrider.speculative.remote.messages import DraftCall, Drafted, Handshake, PreDrafted, Work
from outrider.speculative.remote.requests import RemoteRequests
from outrider.speculative.versions.weights import DraftWeights, LoadedDraft
from outrider.step.kernels import StepKernels, as_ints
from outrider.step.trees import FloatField, IntField

_DEADLINE_SHARE = 0.5  # after which trees stop growing
_PASS_SHARE = 0.9  # of the target's predicted forward pass, for pre-drafting; a late answer is useless


@dataclass
class _Target:
    # Of its requests' ids here. After a failover or a reconnection, two targets may hold a request with one id.
    prefix: str
    jobs: dict[str, DraftJob] = field(default_factory=dict)
    owners: set[bytes] = field(default_factory=set)  # whose requests it has sent
    predrafted: tuple[HostTrees, Sequence[str]] | None = None  # its last trees, and the requests of that call

    def rename(self, work: Work) -> Work:
        new = tuple(request._replace(request_id=self.prefix + request.request_id) for request in work.new)
        return work._replace(new=new, request_ids=tuple(map(self.prefix.__add__, work.request_ids)))


class DraftServer:
    def __init__(
        self,
        drafter: ModelDrafter,
        kernels: StepKernels,
        max_length: int,
        cost: CostModel,
        weights: DraftWeights | None,
        processors: frozenset[str],
        clock: Callable[[], float],
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """The kernels hold requests of up to `max_length` tokens. `info` is added to the stats."""
        self._info = dict(info or {})
        self.version = BASE_VERSION
        self.busy_seconds = 0.0  # leaving out pre-drafting, which fills whatever time there is
        self._drafter = drafter
        self._kernels = kernels
        self._requests = RemoteRequests(kernels, max_length)
        self._cost = cost
        self._weights = weights
        self._processors = processors
        self._clock = clock
        self._targets: dict[Hashable, _Target] = {}
        self._numbers = count()
        self._num_calls = 0

    def handshake(self, replica: str) -> Handshake:
        cost = self._cost
        costs = tuple(cost.curve), cost.per_slot, cost.per_pair, cost.padded_sizes
        return Handshake(replica, self.version, self._drafter.window, tuple(self._processors), *costs)

    def answer(
        self, target: Hashable, call: DraftCall, arrived: float, others_wait: Callable[[], bool]
    ) -> Iterator[Drafted | PreDrafted]:
        """Each answer should be sent as it is yielded. After an error, `forget` the target."""
        if target not in self._targets:
            self._targets[target] = _Target(f"{next(self._numbers)}/")
        started, own = self._clock(), self._targets[target]
        if call.forgotten:
            self._drafter.forget(call.forgotten)
            if self._weights:
                self._weights.forget_kinds(call.forgotten)
            for job in own.jobs.values():
                job.is_forgotten |= job.scope.startswith(call.forgotten)
        for request_id in call.released:
            self._release(own, own.prefix + request_id)
        if call.work is None:
            return
        work = own.rename(call.work)
        self._num_calls += 1
        own.owners.update(owner_of(request.scope) for request in work.new)
        jobs, trees, end = self._requests.update(own.jobs, work), None, arrived
        if work.plan:
            plan, deadline = DraftPlan(*work.plan), arrived + work.deadline * _DEADLINE_SHARE
            places = as_ints([job.index for job in jobs[: len(plan.means)] if self._requests.has_row(job)])
            trees = self._draft(
                [jobs[place] for place in places], plan.part(places), Extension(lambda: self._clock() < deadline)
            )
            passes, end = as_ints(self._drafter.collect().passes if len(places) else []), self._clock()
            yield Drafted(call.step, self.version, self._progress(jobs), trees, passes, end - arrived)
        self.busy_seconds += self._clock() - started
        if len(work.ahead):
            trees = None if others_wait() else self._predraft(own, work, jobs, trees, end, others_wait)
            own.predrafted = trees and (trees, work.request_ids)
            yield PreDrafted(call.step, self.version, self._progress(jobs), trees)

    def serves(self, target: Hashable) -> bool:
        return target in self._targets and bool(self._targets[target].jobs)

    def forget(self, target: Hashable) -> None:
        """Drops a target's requests. Its tenants' cached prefixes go too, since it can no longer report a purge."""
        own = self._targets.pop(target, _Target(""))
        for request_id in list(own.jobs):
            self._release(own, request_id)
        for owner in own.owners:
            self._drafter.forget(owner)

    def load_draft(
        self,
        folder: str | Path | None,
        version: str,
        on_progress: Callable[[float], None],
        lineage: str = MODEL,
        tenants: Collection[str] = (),
    ) -> LoadedDraft:
        assert self._weights is not None and lineage == MODEL
        return self._weights.load(folder, version, on_progress)

    def swap_draft(self, draft: LoadedDraft) -> None:
        assert self._weights is not None
        self._weights.swap(draft)
        self.version = draft.version
        for own in self._targets.values():
            own.predrafted = None

    def stats(self) -> dict[str, Any]:
        load = {"requests": sum(len(own.jobs) for own in self._targets.values()), "calls": self._num_calls}
        versions = {"draft_version": self.version, "draft_versions": {MODEL: self.version}}
        return self._info | versions | {"busy_seconds": self.busy_seconds} | load | self._drafter.stats()

    def _release(self, own: _Target, request_id: str) -> None:
        self._requests.release(own.jobs.pop(request_id))
        self._drafter.release(request_id)
        own.predrafted = own.predrafted and predraft.drop_request(*own.predrafted, request_id)

    def _predraft(
        self,
        own: _Target,
        work: Work,
        jobs: list[DraftJob],
        drafted: HostTrees | None,
        start: float,
        others_wait: Callable[[], bool],
    ) -> HostTrees | None:
        jobs = [jobs[place] for place in work.ahead.tolist() if self._requests.has_row(jobs[place])]
        end = start + work.ahead_seconds * _PASS_SHARE
        context = min(self._drafter.window, sum(job.max_length for job in jobs) // max(1, len(jobs)))
        if not jobs or not (plan := predraft.plan_predraft(self._cost, len(jobs), context, end - self._clock())):
            return None
        earlier = [own.predrafted, drafted and (drafted, work.request_ids)]
        parts = [part for each in earlier if each and (part := predraft.continue_trees(*each, jobs))]
        seeds = predraft.seed_trees(parts, jobs)
        queued = self._kernels.mark()

        def has_time() -> bool:
            """It lets only one pass be queued behind the one that runs, or another target would wait for them all."""
            nonlocal queued
            earlier, queued = queued, self._kernels.mark()
            self._kernels.wait(earlier)
            return self._clock() < end and not others_wait()

        return self._draft(jobs, plan, Extension(has_time, seeds, predraft.MAX_ROOM))

    def _draft(self, jobs: list[DraftJob], plan: DraftPlan, extension: Extension) -> HostTrees | None:
        if not jobs:
            return None
        self._drafter.prepare(jobs)
        self._drafter.submit(jobs, DraftContext(plan), extension)
        note_progress = self._drafter.keep_accepted(None)
        if note_progress is None:  # the cache has room for none of them
            return None
        batches = self._drafter.collect().batches  # one for each set of weights
        downloads = [self._kernels.download(trees.indices, trees.ints, trees.floats) for trees in batches]
        self._kernels.wait(self._kernels.mark())
        note_progress()
        lengths, parts = {job.index: len(job.tokens) for job in jobs}, []
        for indices, ints, floats in downloads:
            arrays = ints[IntField.TOKEN], ints[IntField.PARENT], floats[FloatField.CONFIDENCE]
            whole = HostTrees(indices, as_ints([lengths[index] for index in indices.tolist()]), indices * 0, *arrays)
            parts.append(whole.keep(ints[IntField.KIND] > 0))
        return HostTrees.concatenate(parts)

    def _progress(self, jobs: Sequence[DraftJob]) -> Ints:
        return np.array([self._drafter.num_computed(job.request_id) for job in jobs], np.int64)
