"""The draft's end: one draft model that answers the calls of any number of targets. Use it from one thread."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from outrider.core.scope import owner_of
from outrider.names import MODEL
from outrider.outputs import BASE_VERSION
from outrider.speculative.drafters.base import DraftJob, ExpansionPolicy
from outrider.speculative.drafters.draft_model import ModelDrafter
from outrider.speculative.goodput.budget import ExpectedPass
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.pacing import Pacing
from outrider.speculative.remote.messages import DraftCall, Drafted, Handshake, PreDrafted
from outrider.speculative.remote.predraft import PreDrafter
from outrider.speculative.versions.weights import DraftWeights, LoadedDraft
from outrider.tree import TokenTree

_DEADLINE_SHARE = 0.5  # after which trees stop growing
_PASS_SHARE = 0.9  # of the target's predicted forward pass, for pre-drafting; a late answer is useless


class DraftServer:
    def __init__(
        self,
        drafter: ModelDrafter,
        cost: CostModel,
        weights: DraftWeights | None,
        processors: frozenset[str],
        clock: Callable[[], float],
    ) -> None:
        self.version = BASE_VERSION
        self.busy_seconds = 0.0  # leaving out pre-drafting, which fills whatever time there is
        self._drafter = drafter
        self._cost = cost
        self._weights = weights
        self._processors = processors
        self._clock = clock
        self._jobs: dict[Hashable, dict[str, DraftJob]] = {}  # by target, then request
        self._owners: dict[Hashable, set[bytes]] = {}  # by target: whose requests it has sent
        self._num_calls = 0

    def handshake(self, replica: str) -> Handshake:
        return Handshake(replica, self.version, self._drafter.window, self._processors, self._cost)

    def answer(
        self, target: Hashable, call: DraftCall, arrived: float, others_wait: Callable[[], bool]
    ) -> Iterator[Drafted | PreDrafted]:
        """Each answer should be sent as it is yielded. After an error, `forget` the target."""
        started = self._clock()
        jobs = self._apply(target, call)
        if call.pacing is None:
            return
        self._num_calls += 1
        trees: dict[str, TokenTree] = {}
        if call.now:
            policy = _until(call.pacing, self._clock, arrived + call.deadline * _DEADLINE_SHARE)
            self._drafter.submit(self._prepare([jobs[key] for key in call.now]), policy)
            output, spent = self._drafter.collect(), call.pacing.budget.committed_seconds
            yield Drafted(call.step, self.version, self._progress(call.now), output, self._clock() - arrived, spent)
            trees = output.trees
        self.busy_seconds += self._clock() - started
        if call.ahead and not others_wait():
            expected_pass = call.pacing.expected_pass(trees)
            # A target that waited starts its pass when the first answer arrives, as late as the second will.
            end = (self._clock() if call.now else arrived - call.round_trip) + expected_pass.seconds * _PASS_SHARE
            yield self._predraft(call, [jobs[key] for key in call.ahead], expected_pass, end, others_wait)

    def serves(self, target: Hashable) -> bool:
        return bool(self._jobs.get(target))

    def forget(self, target: Hashable) -> None:
        """Drops a target's requests. Its tenants' cached prefixes go too, since it can no longer report a purge."""
        for request_id in self._jobs.pop(target, ()):
            self._drafter.release(request_id)
        for owner in self._owners.pop(target, ()):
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

    def stats(self) -> dict[str, Any]:
        load = {"requests": sum(map(len, self._jobs.values())), "calls": self._num_calls}
        versions = {"draft_version": self.version, "draft_versions": {MODEL: self.version}}
        return versions | {"busy_seconds": self.busy_seconds} | load | self._drafter.stats()

    def _apply(self, target: Hashable, call: DraftCall) -> dict[str, DraftJob]:
        jobs = self._jobs.setdefault(target, {})
        self._owners.setdefault(target, set()).update(owner_of(job.scope) for job in call.new)
        if call.forgotten:
            self._drafter.forget(call.forgotten)
            for job in jobs.values():
                job.is_forgotten |= job.scope.startswith(call.forgotten)
        for request_id in call.released:
            del jobs[request_id]
            self._drafter.release(request_id)
        jobs |= {job.request_id: job for job in call.new}
        for update in call.updates:
            job = jobs[update.request_id]
            job.tokens, job.shape = [*job.tokens, *update.new_tokens], update.shape
        return jobs

    def _predraft(
        self,
        call: DraftCall,
        jobs: list[DraftJob],
        expected_pass: ExpectedPass,
        end: float,
        others_wait: Callable[[], bool],
    ) -> PreDrafted:
        last = self._clock()

        def has_time() -> bool:
            nonlocal last
            last, latest_pass = self._clock(), self._clock() - last
            return last + latest_pass < end and not others_wait()

        predrafter = PreDrafter(expected_pass, self._cost.max_cheap_tokens(), has_time)
        # A tree from this call's `submit` still has its draft tokens in the cache, which `prepare` would drop.
        self._prepare([job for job in jobs if not (call.now and job.request_id in self._drafter.collect().trees)])
        trees = self._drafter.grow_beyond(jobs, expected_pass.trees, predrafter, resume=bool(call.now))
        return PreDrafted(call.step, self.version, self._progress(call.ahead), predrafter.continuations(trees))

    def _prepare(self, jobs: list[DraftJob]) -> list[DraftJob]:
        for job in jobs:
            self._drafter.prepare(job)
        return jobs

    def _progress(self, request_ids: Iterable[str]) -> dict[str, int]:
        return {request_id: self._drafter.num_computed(request_id) for request_id in request_ids}


def _until(pacing: Pacing, clock: Callable[[], float], end: float) -> ExpansionPolicy:
    def expand_in_time(
        trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], num_other_tokens: int
    ) -> Mapping[str, list[int]]:
        return pacing(trees, leaves, num_other_tokens) if clock() < end else {}

    return expand_in_time
