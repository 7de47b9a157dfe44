"""Which of the lineages needs the trainer next."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from outrider.names import MODEL, join_lineage, main_drafter, split_lineage
from outrider.outputs import BASE_VERSION
from outrider_learning.config import Training
from outrider_learning.registry.state import State, Trigger
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.supervisor.record_selection import plan_watch
from outrider_learning.supervisor.triggers import Drift, due_trigger
from outrider_learning.tasks import RollbackCheck


class Due(NamedTuple):
    lineage: str
    trigger: Trigger


class JobPlanner:
    def __init__(self, training: Training, state: State, buffer: ReplayBuffer, busy_domains: Sequence[str]) -> None:
        self._training = training
        self._state = state
        self._buffer = buffer
        self._drafters = training.runtime.bases
        self._main = main_drafter(self._drafters) or MODEL
        drafts = state.drafts
        self._seated = [
            lineage
            for lineage in drafts.domain_lineages(self._main)
            if {drafts.head(lineage), drafts.active(lineage)} != {BASE_VERSION}
        ]
        self._hopeful = [join_lineage(self._main, domain) for domain in busy_domains]

    def find_obstacle(self, lineage: str) -> str | None:
        """Why it cannot be trained now."""
        (drafter, domain), seats = split_lineage(lineage), self._training.max_domains
        if pinned := self._state.drafts.pins.get(lineage):
            return f"{pinned} is pinned; unpin it first"
        if drafter not in self._drafters:
            return f"this server does not train the drafter {drafter}"
        if domain and drafter != self._main:
            return f"only the main drafter, {self._main}, has a draft for each domain"
        if domain and not seats:
            return "no room for domains: they need --placement colocated, and --domain-memory-gb for a draft or more"
        if domain and lineage not in self._seated and len(self._seated) >= seats:
            return f"no room for the domain {domain}: --domain-memory-gb holds {seats} drafts in a target's replica"
        return None

    def find_due(self, drift: Drift, started: float) -> Due | None:
        """The lineage whose turn is longest past goes first."""
        last_turns = {job.lineage: job.created for job in self._state.jobs}
        buffer = self._buffer.remembering()
        lineages = dict.fromkeys([*self._drafters, *self._seated, *self._hopeful])
        for lineage in sorted(lineages, key=lambda lineage: last_turns.get(lineage, 0)):
            own_drift = drift if lineage == self._main else Drift()
            if not self.find_obstacle(lineage) and (
                trigger := due_trigger(self._training, self._state, buffer, own_drift, started, lineage)
            ):
                return Due(lineage, trigger)
        return None

    def find_watch(self) -> RollbackCheck | None:
        """In random order, so that one that keeps failing does not hold up the others."""
        buffer, lineages = self._buffer.remembering(), [*self._drafters, *self._seated]
        for lineage in random.sample(lineages, len(lineages)):
            is_main = split_lineage(lineage)[0] == self._main
            if watch := plan_watch(self._state.drafts, buffer, lineage, is_main=is_main):
                return watch
        return None
