"""The trainer's upkeep: trims the replay buffer, holds a task's shards, and deletes unneeded checkpoints."""

import logging
import time
from collections.abc import Callable

from outrider_learning.config import Storage
from outrider_learning.errors import ErrorCollector
from outrider_learning.last_error import LastError, first_error
from outrider_learning.purge import erasure
from outrider_learning.registry.checkpoints import CheckpointStore
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.registry import Registry
from outrider_learning.storage.folders import remove_abandoned
from outrider_learning.storage.hidden_states import FeatureStore, shard_id
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.supervisor.shard_holder import ShardHolder
from outrider_learning.tasks import Task

logger = logging.getLogger(__name__)

_PERIOD_S = 60
_SHARD_DELAY_S = 10  # a record can reach the replay buffer before its shard reaches the store


class Housekeeping:
    def __init__(self) -> None:
        self.copied_drafts: list[str] = []  # versions in the store that another deployment trained
        self.has_full_store = False  # of hidden states
        self._holder = ShardHolder()
        self._next_run = 0.0
        self._last_error = LastError("tidying up")

    @property
    def error(self) -> str | None:
        return first_error(self._last_error.message, self._holder.error)

    def schedule_now(self) -> None:
        self._next_run = 0.0

    def forget_unusable_shards(self, storage: Storage) -> None:
        """Keeps the next task from choosing records whose shards are gone, or are the next to be evicted."""

        def is_gone(record_id: str, arrived: float) -> bool:
            shard = shard_id(record_id)
            return shard not in usable and (shard in stored or arrived < listed - _SHARD_DELAY_S)

        listed, budget = time.time(), FeatureStore(storage).read_budget()
        self.has_full_store = budget.is_full
        stored, usable = ({shard.id for shard in shards} for shards in (budget.shards, budget.find_usable()))
        if stored:  # an empty store may only be out of its place
            ReplayBuffer(storage).forget_features(is_gone)

    def run_if_due(self, storage: Storage, registry: Registry, lease_token: str | None, task: Task | None) -> None:
        """`task` is the one that is running."""

        def read_drafts() -> Drafts:
            (state := registry.read()).require_lease(lease_token)
            return state.drafts

        self._holder.follow(storage, task)
        if time.monotonic() <= self._next_run:
            return
        self._next_run = time.monotonic() + _PERIOD_S
        with self._last_error.catching():
            ReplayBuffer(storage).expire()
            self.forget_unusable_shards(storage)
            registry.reconcile()
            if task is None:
                known, self.copied_drafts = self.copied_drafts, prune_checkpoints(storage, read_drafts)
                for name in sorted(set(self.copied_drafts) - set(known)):
                    logger.warning(
                        "%s in the store is not this deployment's; `outrider drafts activate` adopts it", name
                    )


def prune_checkpoints(storage: Storage, read_drafts: Callable[[], Drafts]) -> list[str]:
    """Deletes unneeded checkpoints, and returns the names of those that were copied in, which it keeps.

    Call it only while no job runs, since a running job's checkpoint is not in the registry yet.
    """
    remove_abandoned(storage.scratch.glob("*"))
    copies = []
    for store in map(CheckpointStore, erasure.own_stores(storage, ErrorCollector())):  # the sweeper reports errors
        names = store.list_versions()  # listed first, so that the registry read below knows every one of them
        drafts = read_drafts()
        for name in names:
            found, listed = store.describe(name, even_if_pending=True), drafts.find(name)
            if found and store.is_unadopted(found, drafts):
                copies.append(name)
            # An unreserved name may be a copy in progress.
            elif (found or drafts.has_reserved(name)) and not (listed and listed.stored):
                store.delete(name)
                logger.info("deleted the checkpoint %s, which no version needs", name)
    return copies
