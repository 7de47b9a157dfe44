"""Deletes the checkpoints that no version needs, and leaves alone those that were copied in."""

import logging
from collections.abc import Callable

from outrider_learning.config import Storage
from outrider_learning.errors import Faults
from outrider_learning.purge import erasure
from outrider_learning.registry.drafts import Drafts
from outrider_learning.storage.checkpoints import CheckpointStore
from outrider_learning.storage.folders import remove_abandoned

logger = logging.getLogger(__name__)


def tidy_checkpoints(storage: Storage, read_drafts: Callable[[], Drafts]) -> list[str]:
    """Only while no job runs. Returns the names of the copies."""
    remove_abandoned(storage.scratch.glob("*"))
    copies = []
    for store in map(CheckpointStore, erasure.own_stores(storage, Faults())):  # the sweeper reports the others
        names = store.list_versions()  # before the registry is read, so that none is newer than it
        drafts = read_drafts()
        for name in names:
            found, listed = store.describe(name, even_if_pending=True), drafts.find(name)
            if found and store.is_unadopted(found, drafts):
                copies.append(name)
            elif (found or drafts.has_reserved(name)) and not (listed and listed.stored):  # else a copy is arriving
                store.delete(name)
                logger.info("deleted the checkpoint %s, which no version needs", name)
    return copies
