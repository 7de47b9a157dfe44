"""The copies of deployments' records in a checkpoint store: deployments/MARKER.json.

Files are copied from one store to another, so each copy says where it was written, and by whom.
"""

from typing import Literal

from pydantic import BaseModel

from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.deployment.record import DeploymentRecord, find_homes
from outrider_learning.errors import Unavailable
from outrider_learning.storage.files import MARKERS, StoreFiles


class Copy(BaseModel):
    format_version: Literal[1] = 1
    location: str
    homes: frozenset[str]
    record: DeploymentRecord


class RecordCopies(StoreFiles):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._homes = find_homes(storage)

    def is_own(self, copy: Copy) -> bool:
        return copy.location == self.location and bool(copy.homes & self._homes)

    def read(self) -> Copy:
        self.require_present()
        return self._read_json(f"{self._root}/{MARKERS}/{self._marker}.json", Copy)

    def read_others(self) -> list[Copy]:
        folder = f"{self._root}/{MARKERS}"
        names = set(self._list(r"\w+\.json", folder)) - {f"{self._marker}.json"}
        return [self._read_json(f"{folder}/{name}", Copy) for name in sorted(names)]

    def write(self, marker: str, record: DeploymentRecord) -> None:
        copy = Copy(location=self.location, homes=self._homes, record=record)
        self._write_json(f"{self._root}/{MARKERS}", f"{marker}.json", copy)

    def require_own(self) -> None:
        """A state folder that was cloned lists the stores of its original, and must delete nothing there."""
        if self.location == DEFAULT_STORE:
            self.require_present()
        elif not self.is_own(self.read()):
            raise Unavailable(
                f"the checkpoint store {self.location} was last used with another state folder or Redis; give it "
                f"as --checkpoint-store once if it is this deployment's, or run `outrider forget {self.location}`"
            )
