"""The copies of deployments' records in a checkpoint store: deployments/MARKER.json.

Operators copy files between stores, so each copy says in which store it was written, and by which deployment.
"""

from typing import Literal

from pydantic import BaseModel

from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.deployment.record import DeploymentRecord, find_homes
from outrider_learning.errors import Unavailable
from outrider_learning.storage.files import MARKERS, StoreFiles


class RecordCopy(BaseModel):
    format_version: Literal[1] = 1
    location: str
    homes: frozenset[str]  # of the writer; see `find_homes`
    record: DeploymentRecord


class RecordCopies(StoreFiles):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._homes = find_homes(storage)

    def is_own(self, copy: RecordCopy) -> bool:
        """Whether the copy was written to this store, by a process with this state folder or this Redis."""
        return copy.location == self.location and bool(copy.homes & self._homes)

    def read(self) -> RecordCopy:
        self.require_present()
        return self._read_json(f"{self._root}/{MARKERS}/{self._marker}.json", RecordCopy)

    def read_others(self) -> list[RecordCopy]:
        folder = f"{self._root}/{MARKERS}"
        names = set(self._list(r"\w+\.json", folder)) - {f"{self._marker}.json"}
        return [self._read_json(f"{folder}/{name}", RecordCopy) for name in sorted(names)]

    def write(self, marker: str, record: DeploymentRecord) -> None:
        copy = RecordCopy(location=self.location, homes=self._homes, record=record)
        self._write_json(f"{self._root}/{MARKERS}", f"{marker}.json", copy)

    def require_own(self) -> None:
        """Raises Unavailable unless this deployment may delete from the store.

        A cloned state folder lists the stores of its original, and must delete nothing there.
        """
        if self.location == DEFAULT_STORE:
            self.require_present()
        elif not self.is_own(self.read()):
            raise Unavailable(
                f"the checkpoint store {self.location} was last used with another state folder or Redis; give it "
                f"as --checkpoint-store once if it is this deployment's, or run `outrider forget {self.location}`"
            )
