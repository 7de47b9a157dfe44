"""Brings the drafters and the controller together: from a step's scheduled work to the trees to verify."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from outrider.core.batch import BatchShape, SequenceInput
from outrider.core.request import Request
from outrider.core.scheduler import ScheduledRequest
from outrider.errors import RequestError
from outrider.names import main_drafter
from outrider.outputs import Output
from outrider.sampling.sampler import Row
from outrider.speculation import Speculation, Verifier, count_nodes
from outrider.speculative.drafters.base import Drafter, DraftJob, DraftOutput
from outrider.speculative.drafters.guard import Guard
from outrider.speculative.goodput.budget import StepBudget
from outrider.speculative.goodput.controller import ORDINARY_BACKLOG, Controller
from outrider.speculative.goodput.pacing import Pacing
from outrider.speculative.goodput.selection import select_drafters
from outrider.speculative.goodput.stats import Fallback
from outrider.tree import TokenTree

_MAX_STEP_NODES = 1024  # over all requests, so that no set of fixed trees can make one step huge
_MIN_PACED_NODES = 256  # on top of them if need be, so that fixed trees cannot crowd out `auto`
_REJECTION_SHAPE = (1,) * 4  # that rule cannot be paced: pruning by worth would look at the tokens drawn
# While a first token is pending, catching up gets this share of the step. With none, steady arrivals would starve it.
_CATCH_UP_SHARE = 0.02


@dataclass(slots=True)
class SpeculationStep:
    """One step's speculation."""

    auction: StepBudget
    guesses: dict[str, dict[str, TokenTree]] = field(default_factory=dict)  # by drafter, then request
    fixed: dict[str, TokenTree] = field(default_factory=dict)  # the trees of requests that chose their own shape
    draft_seconds: float = 0.0
    predicted_draft_seconds: float = 0.0
    expected_accepted: float = 0.0
    verify_started: float = 0.0


class Speculator:
    def __init__(self, drafters: Mapping[str, Drafter], controller: Controller, clock: Callable[[], float]) -> None:
        self._drafters = drafters
        self._main = main_drafter(drafters) or list(drafters)[-1]
        self._controller = controller
        self._ledger = controller.ledger
        self._clock = clock
        self._guard = Guard(self._count_fault)
        self.is_on = True

    def resolve(self, wanted: Speculation, is_greedy: bool) -> Speculation:
        """Fills in what a request left open, or refuses what cannot be done."""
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

    def add(self, request: Request) -> None:
        self._controller.add(request)

    def suspend(self, request: Request) -> None:
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.release, request.id)

    def remove(self, request: Request, *, remember: bool) -> None:
        self.suspend(request)
        self._controller.remove(request)
        for name, drafter in self._drafters.items() if remember else ():
            if not self._guard.is_resting(name):
                self._guard.call(name, drafter.remember, _create_job(request, ()))

    def forget_replies(self) -> None:
        for name, drafter in self._drafters.items():
            self._guard.require(name, drafter.forget_all)

    def forget(self, owner: bytes) -> None:
        for name, drafter in self._drafters.items():
            self._guard.require(name, partial(drafter.forget, owner))

    def reconsider(self, drafter: str) -> None:
        self._controller.reconsider(drafter)

    def refresh(self) -> None:
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.refresh)

    def draft(self, work: Sequence[ScheduledRequest]) -> SpeculationStep:
        started = self._clock()
        self._guard.begin_step()
        # A request's first token is never drafted, so that it does not wait for a draft to read the prompt.
        decoding = [item.request for item in work if item.emits and item.request.usage.completion_tokens]
        if not self.is_on:
            for name in self._wanted():
                self._ledger.fallbacks[name][Fallback.SWITCHED_OFF] += len(decoding)
            decoding = []
        first_token_pending = not all(item.request.usage.completion_tokens for item in work)
        bidders = [request for request in decoding if request.speculation.shape is None and request.num_tokens_left > 1]
        jobs = self._create_fixed_jobs(decoding)
        fixed_nodes = {job.request_id: count_nodes(job.shape) for job in jobs}
        max_nodes = max(_MIN_PACED_NODES, _MAX_STEP_NODES - sum(fixed_nodes.values()))
        auction = self._controller.open_budget(work, bidders, fixed_nodes, max_nodes)
        jobs += [_create_job(request, auction.shape) for request in bidders]
        current = SpeculationStep(auction)
        offers = {
            name: own_jobs for name in self._wanted() if (own_jobs := self._guard.call(name, self._offer, name, jobs))
        }
        rivals = self._rank_rivals(auction, offers)
        for name in [name for name in offers if name not in rivals] + rivals:
            self._consult(current, name, offers[name], first_token_pending)
            for request_id, bid in auction.bids.items() if name in rivals else ():
                if bid.is_open_to(name):  # if it had nothing to give, the next may
                    bid.favourite = name if request_id in current.guesses.get(name, ()) else None
        for name, drafter in self._drafters.items():
            self._guard.call(name, drafter.flush)
        self._ledger.seconds["control"] += self._clock() - started - current.draft_seconds
        return current

    def budget(self, current: SpeculationStep) -> dict[str, TokenTree]:
        started = self._clock()
        result = self._controller.settle(current.auction)
        current.expected_accepted = result.expected_accepted
        trees = result.trees | current.fixed
        for name in current.guesses:
            self._guard.call(name, self._drafters[name].add_rows, trees, result.spare_rows)
        current.verify_started = self._clock()
        self._ledger.seconds["control"] += current.verify_started - started
        return trees

    def show_rows(self, current: SpeculationStep, request_id: str, logits: Sequence[Row]) -> None:
        for name in current.guesses:
            self._guard.call(name, self._drafters[name].read_rows, request_id, logits)

    def learn(self, current: SpeculationStep, sequences: Sequence[SequenceInput], outputs: Sequence[Output]) -> None:
        """Takes in the target's pass, which is timed up to this call, and what it emitted."""
        started = self._clock()
        ledger, target, seconds = self._ledger, self._controller.target, started - current.verify_started
        shape = BatchShape.of_sequences(sequences)
        emitted = {output.request_id: output.token_ids for output in outputs if output.token_ids}
        ledger.num_steps += 1
        ledger.seconds["verify"] += seconds
        ledger.lengths.update([len(sequence.tree_parents) for sequence in sequences if sequence.num_logits])
        ledger.plain_seconds += seconds * self._plain_ratio(sequences, shape, sum(map(len, emitted.values())))
        if current.auction.bids and not current.fixed:
            ledger.compare(
                predicted_tokens=len(emitted) + current.expected_accepted,
                predicted_seconds=target.predict(shape) + current.predicted_draft_seconds,
                tokens=sum(map(len, emitted.values())),
                seconds=seconds + current.draft_seconds,
            )
        self._controller.learn_target_time(shape, seconds)
        self._controller.learn_acceptance(current.auction, current.guesses, emitted)
        ledger.seconds["control"] += self._clock() - started

    def main_hits(self, current: SpeculationStep, output: Output) -> list[bool]:
        """How the main drafter's first choices fared against a step's tokens, verified or not."""
        for name, trees in current.guesses.items():
            if (name == self._main or self._drafters[name].speaks_for_main) and output.request_id in trees:
                return trees[output.request_id].first_choice_hits(output.token_ids)
        return []

    def stats(self) -> dict[str, Any]:
        drafters = {name: self._guard.call(name, drafter.stats) or {} for name, drafter in self._drafters.items()}
        own = {"speculation": self.is_on, "drafters": drafters, "error": self._guard.error}
        return own | {"controller": self._controller.describe()}

    def _wanted(self) -> list[str]:
        return [name for name, drafter in self._drafters.items() if self._guard.call(name, drafter.is_wanted)]

    def _count_fault(self, name: str) -> None:
        self._ledger.fallbacks[name][Fallback.FAILED] += 1

    def _offer(self, name: str, jobs: Sequence[DraftJob]) -> list[DraftJob]:
        """The jobs that a drafter may be asked about."""
        jobs = [job for job in jobs if job.speculation.drafter in (None, name)]
        if jobs and self._guard.is_resting(name):
            self._ledger.fallbacks[name][Fallback.FAILED] += len(jobs)
            return []
        return list(filter(self._drafters[name].serves, jobs))

    def _plain_ratio(self, sequences: Sequence[SequenceInput], shape: BatchShape, num_emitted: int) -> float:
        """The predicted time of the plain steps that would emit as much, over that of this pass."""
        if not any(sequence.tree_parents for sequence in sequences):
            return 1.0
        target = self._controller.target
        first = BatchShape.of(
            (sequence.tree_start - sequence.first_slot, sequence.first_slot) for sequence in sequences
        )
        further = BatchShape.of((1, sequence.tree_start) for sequence in sequences if sequence.num_logits)
        num_further = max(0.0, num_emitted / further.rows - 1)
        return (target.predict(first) + num_further * target.predict(further)) / target.predict(shape)

    def _create_fixed_jobs(self, decoding: Sequence[Request]) -> list[DraftJob]:
        jobs, room = [], _MAX_STEP_NODES
        for request in decoding:
            if request.speculation.shape and request.num_tokens_left > 1:
                job = _create_job(request, request.speculation.shape)
                if count_nodes(job.shape) <= room:
                    jobs.append(job)
                    room -= count_nodes(job.shape)
                else:
                    self._ledger.fallbacks[str(job.speculation.drafter)][Fallback.BATCH_FULL] += 1
        return jobs

    def _rank_rivals(self, auction: StepBudget, offers: Mapping[str, list[DraftJob]]) -> list[str]:
        """The drafters that cost time, if there are several, in the order to ask them."""
        costs = {name: cost for name in offers if (cost := self._controller.drafters[name])}
        entrants = {}
        for name, cost in costs.items() if len(costs) > 1 else ():
            if backlogs := self._guard.call(name, self._read_backlogs, name, offers[name]):
                entrants[name] = cost, backlogs
        return select_drafters(auction, entrants) if len(entrants) > 1 else []

    def _read_backlogs(self, name: str, jobs: Sequence[DraftJob]) -> dict[str, int]:
        drafter = self._drafters[name]
        return {job.request_id: drafter.backlog(job) for job in jobs if job.is_paced} if drafter.is_available() else {}

    def _consult(self, current: SpeculationStep, name: str, jobs: list[DraftJob], first_token_pending: bool) -> None:
        if not self._guard.is_resting(name):
            self._guard.call(name, self._take_guesses, current, name, jobs, first_token_pending)
        if self._guard.is_resting(name):  # it has just failed, and may have left these requests half done
            self._ledger.fallbacks[name][Fallback.FAILED] += len(jobs) - 1  # the fault itself has counted for one
            for job in jobs:
                self._guard.call(name, self._drafters[name].release, job.request_id)

    def _take_guesses(
        self, current: SpeculationStep, name: str, jobs: list[DraftJob], first_token_pending: bool
    ) -> None:
        drafter, fallbacks = self._drafters[name], self._ledger.fallbacks
        if not drafter.is_available():
            fallbacks[name][Fallback.UNAVAILABLE] += len(jobs)
            return
        chosen = self._choose_jobs(current.auction, name, jobs, first_token_pending)
        trees = self._run(current, name, chosen).trees if chosen else {}
        if num_unanswered := len(chosen) - len(trees):
            fallbacks[name][Fallback.NO_GUESS if drafter.is_available() else Fallback.UNAVAILABLE] += num_unanswered
        is_modelled = drafter.speaks_for_main or self._controller.drafters[name] is not None
        current.auction.absorb(name, trees, is_modelled=is_modelled)
        current.fixed |= {key: tree for key, tree in trees.items() if key not in current.auction.bids}
        # A token that was drawn at random says nothing about how sure the drafter's best guesses are.
        current.guesses[name] = {key: tree for key, tree in trees.items() if not tree.draft_probs}

    def _choose_jobs(
        self, auction: StepBudget, name: str, jobs: list[DraftJob], first_token_pending: bool
    ) -> list[DraftJob]:
        fixed, paced, backlogs = [], {}, {}
        cost = self._controller.drafters[name]
        allowance = auction.plain_seconds * _CATCH_UP_SHARE if first_token_pending else math.inf
        for job in jobs:
            backlog = self._drafters[name].backlog(job)
            if cost and backlog > ORDINARY_BACKLOG:
                if (seconds := cost.catch_up(backlog, len(job.tokens))) > allowance:
                    self._ledger.fallbacks[name][Fallback.FIRST_TOKEN_PENDING] += 1
                    continue
                allowance -= seconds
            if job.is_paced:
                paced[job.request_id], backlogs[job.request_id] = job, backlog
            else:
                fixed.append(job)
        return fixed + [paced[key] for key in self._controller.engage(auction, name, backlogs, len(fixed))]

    def _run(self, current: SpeculationStep, name: str, jobs: list[DraftJob]) -> DraftOutput:
        drafter, cost = self._drafters[name], self._controller.drafters[name]
        pacing = Pacing(current.auction, name, cost, self._clock)
        started = self._clock()
        drafter.submit(jobs, pacing)
        guesses = drafter.collect()
        seconds = self._clock() - started - pacing.seconds
        current.draft_seconds += seconds
        self._ledger.seconds[f"draft_{name}"] += seconds
        if cost and guesses.passes:
            current.predicted_draft_seconds += cost.per_call + sum(map(cost.predict, guesses.passes))
            cost.observe(guesses.passes, seconds)
        return guesses


def _create_job(request: Request, shape: tuple[int, ...]) -> DraftJob:
    shape = shape[: request.num_tokens_left - 1]  # a pass emits one token beyond the guesses that it accepts
    table = request.table
    options = request.draft_sampler, request.speculation, shape, table, request.domain, request.num_tokens_left
    return DraftJob(request.id, request.tokens, request.prediction, table.scope, *options, table.is_forgotten)
