"""When a job starts by itself."""

import time
from itertools import takewhile

import numpy as np

from outrider.core.tracer import Trace, Verdict
from outrider.names import MODEL
from outrider_learning.config import Training
from outrider_learning.registry.state import State, Trigger
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.supervisor.record_selection import MIN_NEW_PROMPTS

_FAST_TOKENS, _SLOW_TOKENS = 1000, 10_000
_MAX_DOUBLINGS = 4


class Drift:
    """A fast and a slow average of how often the draft's first choice is right, live."""

    def __init__(self) -> None:
        self.fast: float | None = None
        self.slow: float | None = None
        self._tested = 0

    def observe(self, trace: Trace) -> None:
        if tested := int(np.count_nonzero(trace.verdicts)):
            acceptance = np.count_nonzero(trace.verdicts == Verdict.ACCEPTED) / tested
            self._tested += tested
            self.fast, self.slow = (
                (average or 0) + (acceptance - (average or 0)) * min(1, tested / min(self._tested, memory))
                for average, memory in ((self.fast, _FAST_TOKENS), (self.slow, _SLOW_TOKENS))
            )

    @property
    def fall(self) -> float:
        return (self.slow or 0) - (self.fast or 0)

    def reset(self) -> None:
        """The present becomes the norm, so that one fall starts one job."""
        self.slow = self.fast


def due_trigger(
    training: Training, state: State, buffer: ReplayBuffer, drift: Drift, started: float, lineage: str = MODEL
) -> Trigger | None:
    """`started` is when this trainer did, which the schedule counts from until there has been a job."""
    head = state.drafts.find(state.drafts.head(lineage))
    jobs = [job for job in state.jobs if job.lineage == lineage]
    last_job = max([head.data_until if head else 0, *(job.started or job.created for job in jobs)])
    # Once the draft has learned what there is, each fruitless job doubles the traffic that the next one waits for.
    fruitless = sum(1 for _ in takewhile(lambda job: job.state in ("rejected", "failed"), reversed(jobs)))
    enough = training.after_records << min(fruitless, _MAX_DOUBLINGS)
    num_new = buffer.of(lineage).count_since(last_job, max(enough, MIN_NEW_PROMPTS))
    # A backlog is worked through for as long as that gains something.
    if jobs and jobs[-1].state == "promoted":
        num_new += jobs[-1].prompts_left or 0
    if num_new < MIN_NEW_PROMPTS:
        return None
    if 0 < enough <= num_new:
        return "traffic"
    if 0 < training.on_drift < drift.fall:
        return "drift"
    if 0 < training.every_seconds < time.time() - (last_job or started):
        return "schedule"
    return None
