"""Decides which shards of hidden states stay within the size limit, and whether the store admits new ones."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple

from pydantic import BaseModel

# Fractions of the size limit.
_KEPT = 0.95  # by a trim; the rest is for what targets write between their trims
_USABLE = 0.85  # by tasks, so that a hold always leaves room for new shards
_WAITING = 0.5  # for new shards in a full store, since a job replays as many old requests as it takes new ones
WRITTEN_BETWEEN_TRIMS = (1 - _KEPT) / 8  # by each target, so the limit holds for eight of them

_MAX_WAITING = 4096  # as many as a job takes


class Shard(NamedTuple):
    name: str
    size: int

    @property
    def arrival(self) -> float:
        return int(self.name.partition("-")[0]) / 1e6

    @property
    def tenant(self) -> str:
        return self.name.split("-")[1]

    @property
    def id(self) -> str:
        return self.name.partition(".")[0].split("-")[2]


class Hold(BaseModel):
    """What the trainer tells everyone who writes or trims the store."""

    format_version: Literal[1] = 1
    ids: frozenset[str] = frozenset()  # of the shards that the running task reads
    expires: float = 0.0  # the trainer renews it, so the hold ends if the trainer dies
    used_until: float = 0.0  # the start of the last job on a head; later shards are waiting for the next


@dataclass(frozen=True)
class ShardBudget:
    shards: list[Shard]  # newest first
    hold: Hold
    limit: int

    def find_excess(self, oldest: float) -> list[Shard]:
        """Returns the shards to delete. Held ones are the last to go for size, but expire like any other."""
        held, others = self._split_by_hold()
        kept = set(_take_within([shard for shard in (*held, *others) if shard.arrival >= oldest], _KEPT * self.limit))
        return [shard for shard in self.shards if shard not in kept]

    def find_usable(self) -> list[Shard]:
        """Returns the shards that the next task may choose from, newest first."""
        return _take_within(self.shards, _USABLE * self.limit)

    @property
    def is_full(self) -> bool:
        """Whether the store has no free room, and as many shards wait as the next job can use."""
        if not self.shards:
            return False
        held, others = self._split_by_hold()
        waiting = [shard for shard in others if shard.arrival > self.hold.used_until]
        total = _total_size(self.shards)
        next_size, room = total / len(self.shards), min(_WAITING * self.limit, _KEPT * self.limit - _total_size(held))
        has_enough = len(waiting) >= _MAX_WAITING or _total_size(waiting) + next_size > room
        return has_enough and total + next_size > _USABLE * self.limit

    def _split_by_hold(self) -> tuple[list[Shard], list[Shard]]:
        ids = self.hold.ids if self.hold.expires > time.time() else frozenset()
        return [one for one in self.shards if one.id in ids], [one for one in self.shards if one.id not in ids]


def _total_size(shards: Iterable[Shard]) -> int:
    return sum(shard.size for shard in shards)


def _take_within(shards: list[Shard], room: float) -> list[Shard]:
    totals = takewhile(lambda total: total <= room, accumulate(shard.size for shard in shards))
    return shards[: len(list(totals))]
