"""Reads and changes the registry's document, and keeps a copy of its decisions beside the checkpoints."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from outrider.outputs import BASE_VERSION
from outrider_learning.config import Storage
from outrider_learning.errors import Unavailable
from outrider_learning.registry.cells import open_cell
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.state import FORMAT_VERSION, State
from outrider_learning.store import CheckpointStore

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class Registry:
    """Every method may raise Unavailable."""

    def __init__(self, storage: Storage) -> None:
        self._cell = open_cell(storage)
        self.store = CheckpointStore(storage)

    def read(self) -> State:
        document = self._cell.get()
        return self._parse(document) if document else self.update(lambda state: state)

    def update(self, change: Callable[[State], Result]) -> Result:
        """Applies `change` atomically. It runs again if another writer came first, and may raise to refuse."""
        while True:
            document = self._cell.get()
            state = self._parse(document)
            before = state.drafts.model_copy(deep=True)
            result = change(state)
            is_decision = state.drafts != before
            with suppress(Unavailable):  # a rollback must work while the store is away
                if is_decision and self._restore(document, self.store.read_decisions()):
                    continue
            state.drafts.epoch += is_decision
            if self._cell.compare_and_set(document, state.model_dump_json().encode()):
                break
        if is_decision:
            try:
                self.store.write_decisions(state.drafts)
            except Unavailable as error:  # the change stands, and `reconcile` makes up for this
                logger.warning("%s", error)
        return result

    def reconcile(self) -> None:
        """Brings the older of the registry and the store's copy up to date: a Redis may restart from an old dump."""
        copy = self.store.read_decisions()
        while self._restore(self._cell.get(), copy):
            copy = self.store.read_decisions()
        if (drafts := self.read().drafts).epoch > (copy.epoch if copy else 0):
            self.store.write_decisions(drafts)

    def _restore(self, document: bytes, copy: Drafts | None) -> bool:
        """Returns whether the document was older than the copy, and must be read again."""
        state = self._parse(document)
        if copy is None or copy.epoch <= state.drafts.epoch:
            return False
        state.drafts = self._rebuild()
        self._cell.compare_and_set(document, state.model_dump_json().encode())
        return True

    def _parse(self, document: bytes) -> State:
        if not document:
            return State(drafts=self._rebuild())
        try:
            content = json.loads(document)
            if (found := content["format_version"]) != FORMAT_VERSION:
                raise Unavailable(f"the registry has format {found}; this release reads format {FORMAT_VERSION}")
            return State.model_validate(content)
        except (ValueError, TypeError, KeyError) as error:
            raise Unavailable("the registry's document is damaged; delete it, and it is rebuilt") from error

    def _rebuild(self) -> Drafts:
        """Manifests say which versions exist. Only the copy knows which were pinned, rolled back or purged."""
        manifests = self.store.read_manifests()
        drafts = self.store.read_decisions()
        if drafts is None:
            drafts = Drafts(versions=manifests, heads={version.lineage: version.version for version in manifests})
        complete = {BASE_VERSION, *(version.version for version in manifests)}
        for version in drafts.versions:
            version.stored &= version.version in complete
        drafts.abandon({*drafts.heads.values(), *drafts.pins.values()} - complete)
        drafts.last_number = max([drafts.last_number, *(int(name[1:]) for name in self.store.list_versions())])
        return drafts
