"""The target's end: two drafters that share one call a step to a draft replica, which may be slow, dead or new."""

import logging
import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from outrider.errors import first_line
from outrider.names import MODEL
from outrider.speculative.drafters.base import Drafter, DraftJob, DraftOutput
from outrider.speculative.drafters.context_window import window_start
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.pacing import Pacing
from outrider.speculative.remote.messages import (
    Channel,
    DraftCall,
    Drafted,
    Handshake,
    Message,
    PreDrafted,
    Swapped,
    Update,
)
from outrider.speculative.remote.predraft import Continuations
from outrider.tree import TokenTree

logger = logging.getLogger(__name__)

_MAX_NEW_TOKENS = 1 << 17  # in one call, so that resending many contexts is spread over steps
_PREFILL_MARGIN = 3  # a deadline is extended by this many times the predicted prefill


@dataclass(slots=True)
class _RemoteRequestState:
    """The target's record of what the draft replica holds of a request."""

    start: int = 0  # of the draft's context window
    num_sent: int = 0
    num_computed: int = 0
    tree: TokenTree = field(default_factory=TokenTree)  # the last one drafted; the draft keeps the accepted path cached
    continuations: Continuations = field(default_factory=dict)  # of the first `num_sent` tokens


class RemoteDrafter(Drafter):
    """The drafter that a step waits for, up to a deadline. All but `bind` is for the engine's thread.

    After a missed deadline no step waits, until the draft has answered a call in time.
    """

    def __init__(self, deadline: float, clock: Callable[[], float]) -> None:
        super().__init__()
        self.version: str | None = None
        self._base_deadline = deadline
        self._clock = clock
        self._offers: queue.SimpleQueue[tuple[Channel, Handshake]] = queue.SimpleQueue()
        self._bound: tuple[Channel, Handshake] | None = None
        self._states: dict[str, _RemoteRequestState] = {}
        self._released: list[str] = []
        self._ahead: tuple[Sequence[DraftJob], Pacing] | None = None  # to pre-draft for, in this step's call
        self._step = 0
        self._unanswered: DraftCall | None = None
        self._due = 0.0
        # Steps wait for the draft only while it is trusted, which it is until it misses a deadline.
        self._is_trusted = self._was_overdue = False
        self._counts = dict.fromkeys(("calls", "missed_deadlines", "lost_connections"), 0)

    def attach(
        self, processors: frozenset[str], drafters: dict[str, Drafter], costs: dict[str, CostModel | None]
    ) -> None:
        """Adds its two drafters to an engine's. `processors` are the target's.

        Its cost is filled in when it is bound to a replica. Until then it is never asked.
        """
        drafters |= {"ahead": _PreDraftedDrafter(self), MODEL: self}
        costs |= {"ahead": None, MODEL: None}
        self._processors = processors
        self._costs = costs

    def bind(self, channel: Channel, handshake: Handshake) -> None:
        """From any thread. The next step uses this replica, and sends it each context anew."""
        self._offers.put((channel, handshake))

    def refresh(self) -> None:
        while not self._offers.empty():
            self._unbind()
            self._bound = _, handshake = self._offers.get()
            self.version, self._is_trusted = handshake.version, True
            self._costs[MODEL] = handshake.cost
        while self._receive(0):
            pass
        self._was_overdue |= self._unanswered is not None and self._clock() > self._due

    def is_available(self) -> bool:
        return self._bound is not None and self._unanswered is None

    @property
    def overlaps(self) -> bool:
        """Whether the draft runs on other processors than the target, and so can pre-draft during its forward pass."""
        return self._bound is not None and self._processors.isdisjoint(self._bound[1].processors)

    def prepare(self, job: DraftJob) -> None:
        """Once the draft's context window has moved on, the draft must prefill all of it again."""
        state = self._states.get(job.request_id)
        if state and (start := self._window_start(job)) > state.start:
            state.start, state.num_computed, state.tree = start, start, TokenTree()

    def num_uncomputed(self, job: DraftJob) -> int:
        if (state := self._states.get(job.request_id)) is None:
            return len(job.tokens) - self._window_start(job)
        uncomputed = job.tokens[state.num_computed :]
        return len(uncomputed) - len(state.tree.follow(uncomputed[:-1]))

    def submit(self, jobs: Sequence[DraftJob], pacing: Pacing) -> None:
        self._output = DraftOutput()
        self._call(jobs, pacing)

    def collect(self) -> DraftOutput:
        while self._is_trusted and self._unanswered and self._bound:
            if not self._receive(max(0.0, self._due - self._clock())) and self._bound:
                self._is_trusted, self._was_overdue = False, True
                self._counts["missed_deadlines"] += 1
                logger.warning("the draft %s missed its deadline; decoding goes on without it", self._bound[1].replica)
        return self._output

    def take_predrafted(self, jobs: Sequence[DraftJob], pacing: Pacing) -> DraftOutput:
        """Returns the trees that were pre-drafted for the last step's outcome. This step's call asks for new ones."""
        jobs = [job for job in jobs if job.is_adaptive]
        self._ahead = (jobs, pacing) if jobs else None
        trees = {}
        for job in jobs:
            state = self._states.get(job.request_id)
            if state and (tree := state.continuations.get(tuple(job.tokens[state.num_sent :]))):
                trees[job.request_id] = tree
        return DraftOutput(trees)

    def flush(self) -> None:
        """Makes the step's call for pre-drafting alone, if no request was worth waiting for."""
        if self._ahead:
            self._call([], self._ahead[1])

    def forget(self, owner: bytes) -> None:
        """A draft that this call does not reach has lost its connection, which makes it forget too."""
        self._send(DraftCall(self._step, self._released, deadline=self._base_deadline, forgotten=owner))

    def release(self, request_id: str) -> None:
        super().release(request_id)
        if self._states.pop(request_id, None):
            self._released.append(request_id)
            if not self._states:  # there may be no further step to carry the release
                self._send(DraftCall(self._step, self._released, deadline=self._base_deadline))

    def stats(self) -> dict[str, Any]:
        replica = self._bound[1].replica if self._bound else None
        available = self._bound is not None and (self._is_trusted or self._unanswered is None)
        return {"replica": replica, "available": available, "overlaps": self.overlaps, **self._counts}

    def _window_start(self, job: DraftJob) -> int:
        return window_start(len(job.tokens), self._bound[1].window) if self._bound else 0

    def _call(self, now: Sequence[DraftJob], pacing: Pacing) -> None:
        ahead, self._ahead = self._ahead[0] if self._ahead else [], None
        if self._bound is None:
            return
        self._step += 1
        cost = self._bound[1].cost
        prefill_seconds = sum(cost.prefill_seconds(self.num_uncomputed(job), len(job.tokens)) for job in now)
        deadline = self._base_deadline + _PREFILL_MARGIN * min(prefill_seconds, cost.prefill_seconds(1024, 8192))
        call = DraftCall(self._step, self._released, pacing=pacing, deadline=deadline, round_trip=cost.per_call)
        sent = self._describe({job.request_id: job for job in (*now, *ahead)}, call)
        call.now, call.ahead = ([job.request_id for job in jobs if job.request_id in sent] for jobs in (now, ahead))
        if call.now:
            self._unanswered, self._due, self._was_overdue = call, self._clock() + deadline, False
        self._counts["calls"] += 1
        self._send(call)

    def _describe(self, jobs: dict[str, DraftJob], call: DraftCall) -> set[str]:
        """Adds to the call what the draft lacks of each request. Returns the ids of the requests that fitted."""
        sent, room = set(), _MAX_NEW_TOKENS
        for request_id, job in jobs.items():
            if state := self._states.get(request_id):
                call.updates.append(Update(request_id, job.tokens[state.num_sent :], job.shape))
            elif room > 0:
                state = self._states[request_id] = _RemoteRequestState()
                params = replace(job.sampler.params, prediction=None, stop=(), grammar=None, reply_format=None)
                sampler = replace(job.sampler, params=params, constraint=None)
                call.new.append(replace(job, tokens=list(job.tokens), prediction=(), sampler=sampler, target=None))
                room -= len(job.tokens)
            else:
                continue
            state.num_sent, state.continuations = len(job.tokens), {}
            sent.add(request_id)
        return sent

    def _send(self, call: DraftCall) -> None:
        self._released = []
        try:
            if self._bound:
                self._bound[0].send(call, call.deadline)
        except Exception as error:  # whatever the cause, our record of the draft's state is now wrong
            self._lose(error)

    def _receive(self, timeout: float) -> bool:
        try:
            if (message := self._bound[0].receive(timeout) if self._bound else None) is not None:
                self._read(message)
        except Exception as error:  # a draft of another release may send anything
            self._lose(error)
            return False
        return message is not None

    def _read(self, message: Message) -> None:
        if isinstance(message, Swapped):
            self.version = message.version
            for state in self._states.values():
                state.continuations = {}
        elif (message.step, message.version) == (self._step, self.version):  # or it is late
            self._take(message)

    def _take(self, answer: Drafted | PreDrafted) -> None:
        for request_id, num_computed in answer.num_computed.items():
            if state := self._states.get(request_id):
                state.num_computed = num_computed
                if isinstance(answer, PreDrafted):
                    state.continuations = answer.continuations.get(request_id, {})
                else:
                    state.tree = answer.output.trees.get(request_id, TokenTree())
        if isinstance(answer, Drafted) and (call := self._unanswered) and call.pacing:
            self._unanswered = None
            if self._is_trusted:
                self._output = answer.output
                call.pacing.budget.committed_seconds = answer.committed_seconds
            else:
                self._is_trusted = not self._was_overdue and answer.seconds < call.deadline

    def _lose(self, error: Exception) -> None:
        logger.warning("lost the draft replica: %s", first_line(error), exc_info=not isinstance(error, OSError))
        self._counts["lost_connections"] += 1
        self._unbind()

    def _unbind(self) -> None:
        if self._bound:
            self._bound[0].close()
        self._bound = self._unanswered = self._ahead = self.version = None
        self._states, self._released = {}, []


class _PreDraftedDrafter(Drafter):
    """Offers the pre-drafted tokens. They cost a step nothing, because they were drafted during the one before."""

    uses_main_weights = True

    def __init__(self, remote: RemoteDrafter) -> None:
        super().__init__()
        self._remote = remote

    def is_available(self) -> bool:
        return self._remote.is_available()

    def is_wanted(self) -> bool:
        return self._remote.overlaps

    def submit(self, jobs: Sequence[DraftJob], pacing: Pacing) -> None:
        self._output = self._remote.take_predrafted(jobs, pacing)
