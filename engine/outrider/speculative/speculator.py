"""Asks the drafters for a step's draft trees, and gathers them. Every decision is the controller's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from outrider.core.batch import SequenceInput
from outrider.core.request import Request
from outrider.core.scheduler import ScheduledRequest
from outrider.errors import RequestError
from outrider.outputs import Output
from outrider.sampling.sampler import Row
from outrider.speculation_params import Speculation, Verifier
from outrider.speculative.drafters.base import Drafter, DraftJob, RemembersReplies, UsesSpareTokens
from outrider.speculative.drafters.guard import DrafterFaultGuard
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.pacing import Pacing
from outrider.speculative.goodput.policy import StepPolicy
from outrider.speculative.goodput.stats import Fallback
from outrider.speculative.goodput.timing import StepTimer
from outrider.speculative.registry import main_drafter
from outrider.tree import TokenTree

# The rejection rule needs a fixed shape: pruning its tree would depend on the tokens drawn, and so bias them.
_REJECTION_SHAPE = (1,) * 4


@dataclass(slots=True)
class SpeculationStep:
    timer: StepTimer
    policy: StepPolicy
    drafted: dict[str, dict[str, TokenTree]] = field(default_factory=dict)  # by drafter, then request; before pruning
    fixed: dict[str, TokenTree] = field(default_factory=dict)  # the trees of requests that chose their own shape
    expected_accepted: float = 0.0


class Speculator:
    def __init__(self, drafters: Mapping[str, Drafter], controller: Controller, clock: Callable[[], float]) -> None:
        self.is_on = True
        self._drafters = drafters
        self._with_memory = {name: each for name, each in drafters.items() if isinstance(each, RemembersReplies)}
        self._with_spare_tokens = {name: each for name, each in drafters.items() if isinstance(each, UsesSpareTokens)}
        self._main = main_drafter(drafters) or list(drafters)[-1]
        self._controller = controller
        self._fallbacks = controller.stats.fallbacks
        self._clock = clock
        self._guard = DrafterFaultGuard(self._count_fault)

    def resolve(self, wanted: Speculation, is_greedy: bool) -> Speculation:
        """Fills in what a request left open, or refuses what these drafters cannot do."""
        if wanted.drafter is not None and wanted.drafter not in self._drafters:
            message = f"speculation needs the drafter {wanted.drafter!r}; loaded are: {', '.join(self._drafters)}"
            raise RequestError(message, "speculation")
        if wanted.shape == () or (wanted.shape is None and wanted.verifier is Verifier.COUPLED):
            return replace(wanted, verifier=Verifier.COUPLED)
        name = wanted.drafter or self._main
        if wanted.verifier is not Verifier.COUPLED and not self._drafters[name].samples:
            raise RequestError(
                "speculation's rejection rule needs a draft model in the target's replica", "speculation"
            )
        # For a greedy request the rules coincide.
        verifier = Verifier.COUPLED if is_greedy else wanted.verifier
        return replace(wanted, drafter=name, shape=wanted.shape or _REJECTION_SHAPE, verifier=verifier)

    def draft(self, scheduled: Sequence[ScheduledRequest]) -> SpeculationStep:
        timer = StepTimer(self._controller, self._clock)
        self._guard.begin_step()
        wanted = [name for name, drafter in self._drafters.items() if self._guard.call(name, drafter.is_wanted)]
        # A request's first token is never drafted, so that it does not wait for a draft's prefill.
        decoding = [item.request for item in scheduled if item.emits and item.request.usage.completion_tokens]
        if not self.is_on:
            for name in wanted:
                self._fallbacks[name][Fallback.SWITCHED_OFF] += len(decoding)
            decoding = []
        step = SpeculationStep(timer, StepPolicy(self._controller, scheduled, decoding))
        jobs = {request.id: _create_job(request, shape) for request, shape in step.policy.shapes}
        uncomputed = {name: counts for name in wanted if (counts := self._offer(name, list(jobs.values())))}
        for name in step.policy.order_drafters(uncomputed):
            self._guard.call(name, self._ask, step, name, jobs, uncomputed[name])
            self._recover(name, list(uncomputed[name]))
            step.policy.record_answers(name, step.drafted.get(name, ()))
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.flush)
        return step

    def budget(self, step: SpeculationStep) -> dict[str, TokenTree]:
        """Returns, by request id, the draft tokens that are worth their place in the target's forward pass."""
        selection = self._controller.select_nodes(step.policy.budget)
        step.expected_accepted = selection.expected_accepted
        trees = selection.trees | step.fixed
        for name, drafter in self._with_spare_tokens.items():
            if name in step.drafted:
                self._guard.call(name, drafter.add_spare_tokens, trees, selection.num_spare_tokens)
        step.timer.begin_verify()
        return trees

    def show_logits(self, step: SpeculationStep, request_id: str, logits: Sequence[Row]) -> None:
        for name, drafter in self._with_spare_tokens.items():
            if name in step.drafted:
                self._guard.call(name, drafter.read_logits, request_id, logits)

    def learn(self, step: SpeculationStep, sequences: Sequence[SequenceInput], outputs: Sequence[Output]) -> None:
        """Tells the controller how long the target's forward pass took, up to this call, and what it emitted."""
        emitted = {output.request_id: output.token_ids for output in outputs if output.token_ids}
        is_predicted = step.policy.budget.candidates and not step.fixed
        expected_tokens = len(emitted) + step.expected_accepted if is_predicted else None
        step.timer.end_verify(sequences, sum(map(len, emitted.values())), expected_tokens)
        self._controller.learn_acceptance(step.policy.budget, step.drafted, emitted)
        step.timer.end_step()

    def main_hits(self, step: SpeculationStep, output: Output) -> list[bool]:
        """Returns, for the step's first tokens, whether each was the main drafter's first choice, pruned or not."""
        for name, trees in step.drafted.items():
            if (name == self._main or self._drafters[name].uses_main_weights) and output.request_id in trees:
                return trees[output.request_id].first_choice_hits(output.token_ids)
        return []

    def add(self, request: Request) -> None:
        self._controller.add(request)

    def suspend(self, request: Request) -> None:
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.release, request.id)

    def remove(self, request: Request, *, remember: bool) -> None:
        self.suspend(request)
        self._controller.remove(request)
        for name, drafter in self._with_memory.items() if remember else ():
            if not self._guard.is_backing_off(name):
                self._guard.call(name, drafter.remember, _create_job(request, ()))

    def forget_replies(self) -> None:
        for name, drafter in self._with_memory.items():
            self._guard.require(name, drafter.forget_all)

    def forget(self, owner: bytes) -> None:
        for name, drafter in self._drafters.items():
            self._guard.require(name, partial(drafter.forget, owner))

    def reconsider(self, drafter: str) -> None:
        self._controller.reconsider(drafter)

    def refresh(self) -> None:
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.refresh)

    def stats(self) -> dict[str, Any]:
        drafters = {name: self._guard.call(name, drafter.stats) or {} for name, drafter in self._drafters.items()}
        own = {"speculation": self.is_on, "drafters": drafters, "error": self._guard.error}
        return own | {"controller": self._controller.describe()}

    def _offer(self, name: str, jobs: Sequence[DraftJob]) -> dict[str, int]:
        """Returns the requests that a drafter can serve, each with how many tokens it would have to prefill."""
        jobs = [job for job in jobs if job.speculation.drafter in (None, name)]
        if not jobs:
            return {}
        if self._guard.is_backing_off(name):
            self._fallbacks[name][Fallback.FAILED] += len(jobs)
            return {}
        uncomputed = self._guard.call(name, self._prepare, name, jobs)
        self._recover(name, [job.request_id for job in jobs])
        return uncomputed or {}

    def _prepare(self, name: str, jobs: Sequence[DraftJob]) -> dict[str, int]:
        drafter = self._drafters[name]
        jobs = list(filter(drafter.serves, jobs))
        if jobs and not drafter.is_available():
            self._fallbacks[name][Fallback.UNAVAILABLE] += len(jobs)
            return {}
        for job in jobs:
            drafter.prepare(job)
        return {job.request_id: drafter.num_uncomputed(job) for job in jobs}

    def _ask(self, step: SpeculationStep, name: str, jobs: Mapping[str, DraftJob], uncomputed: dict[str, int]) -> None:
        drafter, budget = self._drafters[name], step.policy.budget
        chosen = [jobs[request_id] for request_id in step.policy.choose_requests(name, uncomputed)]
        trees = self._run(step, name, chosen) if chosen else {}
        if num_unanswered := len(chosen) - len(trees):
            self._fallbacks[name][Fallback.NO_GUESS if drafter.is_available() else Fallback.UNAVAILABLE] += (
                num_unanswered
            )
        budget.merge(name, trees, is_modelled=drafter.uses_main_weights or self._controller.drafters[name] is not None)
        step.fixed |= {key: tree for key, tree in trees.items() if key not in budget.candidates}
        # A token that was drawn at random says nothing about how good the drafter's first choices are.
        step.drafted[name] = {key: tree for key, tree in trees.items() if not tree.draft_probs}

    def _run(self, step: SpeculationStep, name: str, jobs: list[DraftJob]) -> dict[str, TokenTree]:
        drafter = self._drafters[name]
        pacing = Pacing(step.policy.budget, name, self._controller.drafters[name], self._clock)
        started = self._clock()
        drafter.submit(jobs, pacing)
        output = drafter.collect()
        step.timer.add_drafting(name, output.passes, self._clock() - started - pacing.seconds)
        return output.trees

    def _recover(self, name: str, request_ids: Sequence[str]) -> None:
        """If the drafter has just failed, it may have left its state for these requests half updated."""
        if self._guard.is_backing_off(name):
            self._fallbacks[name][Fallback.FAILED] += len(request_ids) - 1  # the fault itself has counted for one
            for request_id in request_ids:
                self._guard.call(name, self._drafters[name].release, request_id)

    def _count_fault(self, name: str) -> None:
        self._fallbacks[name][Fallback.FAILED] += 1


def _create_job(request: Request, shape: tuple[int, ...]) -> DraftJob:
    table = request.table
    options = request.draft_sampler, request.speculation, shape, table, request.domain, request.num_tokens_left
    return DraftJob(request.id, request.tokens, request.reply.prediction, table.scope, *options, table.is_forgotten)
