"""Asks the drafters for a step's draft trees, and gathers them on the device. Every decision is the controller's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from outrider.core.batch import Ints
from outrider.core.request import Request
from outrider.core.scheduler import ScheduledRequest
from outrider.errors import RequestError
from outrider.speculation_params import Speculation, Verifier
from outrider.speculative.drafters.base import DraftContext, Drafter, DraftJob, RemembersReplies, UsesSpareTokens
from outrider.speculative.drafters.guard import DrafterFaultGuard
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.policy import Offer, StepPolicy
from outrider.speculative.goodput.stats import Fallback
from outrider.speculative.registry import main_drafter
from outrider.speculative.step_drafts import StepDrafts
from outrider.step.kernels import StepKernels, as_ints
from outrider.step.records import Accepted

# The rejection rule needs a fixed shape: pruning its tree would depend on the tokens drawn, and so bias them.
_REJECTION_SHAPE = (1,) * 4


class Speculator:
    def __init__(
        self, drafters: Mapping[str, Drafter], controller: Controller, kernels: StepKernels, vocab_size: int
    ) -> None:
        self.is_on = True
        self._drafters = drafters
        self._with_memory = {name: each for name, each in drafters.items() if isinstance(each, RemembersReplies)}
        self._with_spare_tokens = {name: each for name, each in drafters.items() if isinstance(each, UsesSpareTokens)}
        self._main = main_drafter(drafters) or list(drafters)[-1]
        self._controller = controller
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._fallbacks = controller.stats.fallbacks
        self._guard = DrafterFaultGuard(self._count_fault)
        self._jobs: dict[Request, DraftJob] = {}
        # The numbers of the drafters whose first choices the query log records.
        names = [name for name, each in drafters.items() if name == self._main or each.uses_main_weights]
        self.main_numbers = [controller.numbers[name] for name in names]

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

    def draft(self, scheduled: Sequence[ScheduledRequest], wait_for_tokens: Callable[[], None]) -> StepDrafts:
        """`wait_for_tokens` returns once the host has the tokens of the step before."""
        self._guard.begin_step()
        is_on = self.is_on
        policy = StepPolicy(self._controller, scheduled, is_on)
        step = StepDrafts(self._controller, policy, self._kernels, self._vocab_size)
        wanted = [name for name, drafter in self._drafters.items() if self._guard.call(name, drafter.is_wanted)]
        for name in () if is_on else wanted:
            self._fallbacks[name][Fallback.SWITCHED_OFF] += int(policy.is_decoding.sum())
        jobs = self._update_jobs(scheduled, policy)
        offers = {name: offer for name in wanted if (offer := self._offer(name, jobs))}
        for name in policy.order_drafters(offers):
            self._ask(step, name, jobs, offers[name], wait_for_tokens)
        for name in self._with_spare_tokens:
            if name in step.drafting:
                self._guard.call(name, self._add_spare_trees, step, name, jobs)
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.flush)
        return step

    def keep_accepted(self, step: StepDrafts, accepted: Accepted) -> list[Callable[[], object]]:
        """Returns what to call once the host has the step's tokens."""
        hooks = {name: self._guard.call(name, self._drafters[name].keep_accepted, accepted) for name in step.asked}
        return [partial(self._guard.call, name, hook) for name, hook in hooks.items() if hook]

    def show_predictions(self, step: StepDrafts, predictions: Ints, places: Ints) -> None:
        for name, by_request in step.read_predictions(predictions, places).items():
            self._guard.call(name, self._with_spare_tokens[name].read_predictions, by_request)

    def add(self, request: Request) -> None:
        options = request.options.draft_sampler, request.speculation, (), request.table, request.domain
        job = DraftJob(request.id, request.tokens, request.reply.prediction, request.table.scope, *options)
        job.wants_base, job.adapter = request.speculation.wants_base, request.adapter
        self._jobs[request] = job

    def start(self, request: Request) -> None:
        self._jobs[request].row = request.row
        self._controller.start(request)

    def stop(self, request: Request) -> None:
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.release, request.id)

    def remove(self, request: Request, *, remember: bool) -> None:
        job = self._jobs.pop(request)
        self._controller.remove(request)
        for name, drafter in self._with_memory.items() if remember else ():
            if not self._guard.is_backing_off(name):
                self._guard.call(name, drafter.remember, job)

    def add_reply(self, scope: bytes, tokens: Sequence[int], num_prompt_tokens: int, created: float) -> None:
        for name, drafter in self._with_memory.items():
            self._guard.call(name, drafter.add_reply, scope, tokens, num_prompt_tokens, created)

    def expire_replies(self, before: float) -> None:
        for name, drafter in self._with_memory.items():
            self._guard.require(name, partial(drafter.expire, before))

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

    def _update_jobs(self, scheduled: Sequence[ScheduledRequest], policy: StepPolicy) -> dict[int, DraftJob]:
        """Returns the jobs of the requests to draft for, by their index in the step."""
        jobs, shape, tokens_left = {}, policy.budget.shape, policy.tokens_left.tolist()
        for index in (*policy.fixed_shapes, *policy.is_adaptive.nonzero()[0].tolist()):
            item = scheduled[index]
            request = item.request
            job = jobs[index] = self._jobs[request]
            job.index, job.num_tokens_left, job.is_forgotten = index, tokens_left[index], request.table.is_forgotten
            job.shape = policy.fixed_shapes.get(index) or shape[: tokens_left[index] - 1]
            job.min_length, job.max_length = request.max_length - tokens_left[index], request.num_slots
            job.target_is_current = item.num_tokens == 1
        return jobs

    def _offer(self, name: str, jobs: Mapping[int, DraftJob]) -> Offer | None:
        own = [job for job in jobs.values() if job.speculation.drafter in (None, name)]
        if not own:
            return None
        if self._guard.is_backing_off(name):
            self._fallbacks[name][Fallback.FAILED] += len(own)
            return None
        offer = self._guard.call(name, self._prepare, name, own)
        self._recover(name, own)
        return offer

    def _prepare(self, name: str, jobs: list[DraftJob]) -> Offer | None:
        drafter = self._drafters[name]
        if not (jobs := list(filter(drafter.serves, jobs))):
            return None
        if not drafter.is_available():
            self._fallbacks[name][Fallback.UNAVAILABLE] += len(jobs)
            return None
        return as_ints([job.index for job in jobs]), as_ints(drafter.prepare(jobs))

    def _ask(
        self,
        step: StepDrafts,
        name: str,
        jobs: Mapping[int, DraftJob],
        offer: Offer,
        wait_for_tokens: Callable[[], None],
    ) -> None:
        indices = step.policy.choose_requests(name, *offer)
        chosen, answered = [jobs[index] for index in indices.tolist()], None
        if chosen:
            started = self._kernels.mark()
            if self._guard.call(name, self._drafters[name].needs_tokens, chosen):
                wait_for_tokens()  # outside the guard: an error of the device is no drafter's fault
            if not self._guard.is_backing_off(name):
                answered = self._guard.call(name, self._run, step, name, chosen, indices, started)
            self._recover(name, [jobs[index] for index in offer[0].tolist()])
        step.policy.record_trees(name, indices[:0] if answered is None else answered)

    def _run(self, step: StepDrafts, name: str, jobs: list[DraftJob], indices: Ints, started: object) -> Ints:
        drafter, policy = self._drafters[name], step.policy
        plan = policy.plan(name, indices) if self._controller.drafters[name] else None
        step.asked.append(name)
        drafter.submit(
            jobs, DraftContext(plan, step.offered() if drafter.uses_offered else None, policy.budget.pass_seconds)
        )
        answered = step.add(
            name, jobs, drafter.collect(), started, is_modelled=drafter.uses_main_weights or plan is not None
        )
        if num_unanswered := len(jobs) - len(answered):
            reason = Fallback.NO_GUESS if drafter.is_available() else Fallback.UNAVAILABLE
            self._fallbacks[name][reason] += num_unanswered
        return answered

    def _add_spare_trees(self, step: StepDrafts, name: str, jobs: Mapping[int, DraftJob]) -> None:
        trees = self._with_spare_tokens[name].spare_trees(step.policy.budget.count_spare_tokens())
        step.add_spare(name, list(jobs.values()), trees)

    def _recover(self, name: str, jobs: Sequence[DraftJob]) -> None:
        """If the drafter has just failed, it may have left its state for these requests half updated."""
        if self._guard.is_backing_off(name):
            self._fallbacks[name][Fallback.FAILED] += len(jobs) - 1  # the fault itself has counted for one
            for job in jobs:
                self._guard.call(name, self._drafters[name].release, job.request_id)

    def _count_fault(self, name: str) -> None:
        self._fallbacks[name][Fallback.FAILED] += 1
