"""The target's end: two drafters that share one call a step to a draft replica, which may be slow, dead or new."""

import logging
import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outrider.core.batch import BatchShape
from outrider.errors import first_line
from outrider.names import MODEL
from outrider.speculative.drafters.base import DraftContext, Drafter, DraftJob, DraftOutput
from outrider.speculative.drafters.context_window import window_start
from outrider.speculative.drafters.host_trees import HostTrees
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.goodput.plan import DraftPlan
from outrider.speculative.remote.codec import decode, encode
from outrider.speculative.remote.messages import (
    MAX_UNANSWERED,
    Channel,
    DraftCall,
    Drafted,
    Handshake,
    Plan,
    PreDrafted,
    Swapped,
    Work,
)
from outrider.speculative.remote.predraft import continue_trees, drop_request
from outrider.speculative.remote.requests import describe_request
from outrider.step.kernels import as_ints

logger = logging.getLogger(__name__)

_MAX_NEW_TOKENS = 1 << 17  # in one call, so that resending many contexts is spread over steps
_PREFILL_MARGIN = 3  # a deadline is extended by this many times the predicted prefill


@dataclass(slots=True)
class _Sent:
    """The target's record of what the draft replica holds of a request."""

    num_tokens: int = 0
    num_computed: int = 0


class _Binding(NamedTuple):
    channel: Channel
    handshake: Handshake
    cost: CostModel


class _LastCall(NamedTuple):
    request_ids: Sequence[str]
    indices: list[int]  # in the step
    deadline: float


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
        self._bound: _Binding | None = None
        self._sent: dict[str, _Sent] = {}
        self._released: list[str] = []
        self._ahead: Sequence[DraftJob] = ()  # to pre-draft for, in this step's call
        self._pass_seconds = 0.0
        self._predrafted: tuple[HostTrees, Sequence[str]] | None = None
        self._step = self._num_predrafting = 0
        self._last_call = _LastCall((), [], 0.0)
        self._due: float | None = None  # while a call that a step waited for is unanswered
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
            channel, handshake = self._offers.get()
            cost = CostModel(handshake.curve, handshake.per_slot, handshake.per_pair, has_call_overhead=True)
            cost.window, cost.padded_sizes = handshake.window, handshake.padded_sizes
            self._bound, self._costs[MODEL] = _Binding(channel, handshake, cost), cost
            self.version, self._is_trusted = handshake.version, True
        while self._receive(0):
            pass
        self._was_overdue |= self._due is not None and self._clock() > self._due

    def is_available(self) -> bool:
        return self._bound is not None and self._due is None

    @property
    def overlaps(self) -> bool:
        """Whether the draft runs on other processors than the target, and so can pre-draft during its forward pass."""
        return self._bound is not None and self._processors.isdisjoint(self._bound.handshake.processors)

    def prepare(self, jobs: Sequence[DraftJob]) -> list[int]:
        """Once the draft's context window has moved on, the draft must prefill all of it again."""
        window, unsent = self._bound.handshake.window if self._bound else 0, _Sent()
        starts = [0 if job.min_length <= window else window_start(job.min_length, window) for job in jobs]
        return [
            max(1, job.min_length - max(start, self._sent.get(job.request_id, unsent).num_computed))
            for job, start in zip(jobs, starts, strict=True)
        ]

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext) -> None:
        self._output = DraftOutput()
        self._call(jobs, context.plan)

    def collect(self) -> DraftOutput:
        while self._is_trusted and self._due is not None and self._bound:
            if not self._receive(max(0.0, self._due - self._clock())) and self._bound:
                self._is_trusted, self._was_overdue = False, True
                self._counts["missed_deadlines"] += 1
                replica = self._bound.handshake.replica
                logger.warning("the draft %s missed its deadline; decoding goes on without it", replica)
        output, self._output = self._output, DraftOutput()
        return output

    def take_predrafted(self, jobs: Sequence[DraftJob], pass_seconds: float) -> HostTrees | None:
        """Returns the trees that were pre-drafted for the last step's outcome. This step's call asks for new ones."""
        while self._receive(0):
            pass
        self._ahead, self._pass_seconds = jobs if self._num_predrafting < MAX_UNANSWERED else (), pass_seconds
        return self._predrafted and continue_trees(*self._predrafted, jobs)

    def flush(self) -> None:
        """Makes the step's call for pre-drafting alone, if no request was worth waiting for."""
        if self._ahead:
            self._call([], None)

    def forget(self, owner: bytes) -> None:
        """A draft that this call does not reach has lost its connection, which makes it forget too."""
        self._send(forgotten=owner)

    def release(self, request_id: str) -> None:
        self._predrafted = self._predrafted and drop_request(*self._predrafted, request_id)
        if self._sent.pop(request_id, None):
            self._released.append(request_id)
            if not self._sent:  # there may be no further step to carry the release
                self._send()

    def stats(self) -> dict[str, Any]:
        replica = self._bound.handshake.replica if self._bound else None
        available = self._bound is not None and (self._is_trusted or self._due is None)
        return {"replica": replica, "available": available, "overlaps": self.overlaps, **self._counts}

    def _call(self, now: Sequence[DraftJob], plan: DraftPlan | None) -> None:
        ahead, self._ahead = self._ahead, ()
        if self._bound is None:
            return
        cost, deadline = self._bound.cost, self._base_deadline
        if now:
            uncomputed, lengths = as_ints(self.prepare(now)), as_ints([job.min_length for job in now])
            prefill_seconds = float(cost.prefill_seconds(uncomputed, lengths).sum())
            deadline += _PREFILL_MARGIN * min(prefill_seconds, cost.prefill_seconds(1024, 8192))
        jobs, new = self._admit({job.request_id: job for job in (*now, *ahead)})
        places = {job.request_id: place for place, job in enumerate(jobs)}
        admitted = as_ints([place for place, job in enumerate(now) if job.request_id in places])
        counts: list[int] = []
        tokens: list[int] = []
        for job in jobs:
            sent = self._sent[job.request_id]
            tokens += job.tokens[sent.num_tokens :]
            counts.append(len(job.tokens) - sent.num_tokens)
            sent.num_tokens = len(job.tokens)
        plan = plan.part(admitted) if plan and len(admitted) else None
        work = Work(
            new=tuple(map(describe_request, new)),
            request_ids=tuple(places),
            counts=as_ints(counts),
            tokens=as_ints(tokens),
            depths=as_ints([len(job.shape) for job in jobs]),
            width=next((job.shape[0] for job in jobs if job.is_adaptive), 1),
            fixed_shapes={place: job.shape for place, job in enumerate(jobs) if job.speculation.shape is not None},
            plan=Plan(*[getattr(plan, name) for name in Plan._fields]) if plan else None,
            deadline=deadline,
            ahead=as_ints([places[job.request_id] for job in ahead if job.request_id in places]),
            # A target that waited starts its pass when the first answer arrives, as late as the second will.
            ahead_seconds=self._pass_seconds - (0 if plan else min(cost.per_call, self._pass_seconds / 2)),
        )
        self._step += 1
        self._num_predrafting += len(work.ahead) > 0
        self._last_call = _LastCall(work.request_ids, [job.index for job in jobs], deadline)
        if plan:
            self._due, self._was_overdue = self._clock() + deadline, False
        self._counts["calls"] += 1
        self._send(work=work)

    def _admit(self, jobs: dict[str, DraftJob]) -> tuple[list[DraftJob], list[DraftJob]]:
        """Returns the jobs that fit in the call, and those of them that the draft does not have yet."""
        new, room = [], _MAX_NEW_TOKENS
        for request_id, job in jobs.items():
            if request_id not in self._sent and room > 0:
                self._sent[request_id] = _Sent()
                new.append(job)
                room -= len(job.tokens)
        return [job for request_id, job in jobs.items() if request_id in self._sent], new

    def _send(self, forgotten: bytes | None = None, work: Work | None = None) -> None:
        call, self._released = DraftCall(self._step, tuple(self._released), forgotten, work), []
        try:
            if self._bound:
                self._bound.channel.send(encode(call), work.deadline if work else self._base_deadline)
        except Exception as error:  # whatever the cause, our record of the draft's state is now wrong
            self._lose(error)

    def _receive(self, timeout: float) -> bool:
        try:
            if (data := self._bound.channel.receive(timeout) if self._bound else None) is not None:
                self._read(decode(data))
        except Exception as error:
            self._lose(error)
            return False
        return data is not None

    def _read(self, message: Swapped | Drafted | PreDrafted) -> None:
        if isinstance(message, Swapped):
            self.version, self._predrafted = message.version, None
            return
        self._num_predrafting -= isinstance(message, PreDrafted)
        if (message.step, message.version) != (self._step, self.version):  # it is late
            return
        call = self._last_call
        for request_id, num_computed in zip(call.request_ids, message.num_computed.tolist(), strict=True):
            if sent := self._sent.get(request_id):
                sent.num_computed = num_computed
        if isinstance(message, PreDrafted):
            self._predrafted = message.trees and (message.trees, call.request_ids)
            for request_id in set(call.request_ids).difference(self._sent):
                self.release(request_id)
        elif self._due is not None:
            self._due = None
            if self._is_trusted:
                trees = message.trees and message.trees._replace(indices=as_ints(call.indices)[message.trees.indices])
                self._output = DraftOutput(arrays=trees, passes=[BatchShape(*each) for each in message.passes.tolist()])
            else:
                self._is_trusted = not self._was_overdue and message.seconds < call.deadline

    def _lose(self, error: Exception) -> None:
        logger.warning("lost the draft replica: %s", first_line(error), exc_info=not isinstance(error, OSError))
        self._counts["lost_connections"] += 1
        self._unbind()

    def _unbind(self) -> None:
        if self._bound:
            self._bound.channel.close()
        self._bound = self._due = self._predrafted = self.version = None
        self._sent, self._released, self._ahead, self._num_predrafting = {}, [], (), 0


class _PreDraftedDrafter(Drafter):
    """Offers the pre-drafted tokens. No step waits for them, because they were drafted during the one before."""

    uses_main_weights = True

    def __init__(self, remote: RemoteDrafter) -> None:
        super().__init__()
        self._remote = remote

    def is_available(self) -> bool:
        return self._remote.is_available()

    def is_wanted(self) -> bool:
        return self._remote.overlaps

    def serves(self, job: DraftJob) -> bool:
        return job.speculation.shape is None

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext) -> None:
        self._output = DraftOutput(arrays=self._remote.take_predrafted(jobs, context.pass_seconds))

    def collect(self) -> DraftOutput:
        output, self._output = self._output, DraftOutput()
        return output
