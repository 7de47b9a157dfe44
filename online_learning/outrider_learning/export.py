"""A version as a model folder in the hub's format: its own weights, and the base draft's other files."""

from dataclasses import dataclass
from pathlib import Path

from outrider.hub import companion_files, weight_files
from outrider_learning.errors import NotFound
from outrider_learning.registry.registry import Registry
from outrider_learning.store import WEIGHTS_FILE


@dataclass(frozen=True)
class ExportedFile:
    name: str
    sha256: str | None = None  # of learned weights


class Export:
    def __init__(self, registry: Registry, base_draft: Path, name: str) -> None:
        drafts = registry.read().drafts
        drafts.require_stored(name)
        self._store = registry.store
        self._version = drafts.find(name)
        files = companion_files(base_draft)
        if self._version:  # its weights are in one file, whether or not the base's are
            files = [file for file in files if not file.name.endswith(".index.json")]
        else:
            files += weight_files(base_draft)
        self._base_files = {file.name: file for file in files}

    def list_files(self) -> list[ExportedFile]:
        learned = [ExportedFile(WEIGHTS_FILE, self._version.checksum)] if self._version else []
        return [*map(ExportedFile, self._base_files), *learned]

    def read(self, name: str, offset: int, size: int) -> bytes:
        if self._version and name == WEIGHTS_FILE:
            file = self._store.open(self._version.version, name)
        elif name in self._base_files:
            file = self._base_files[name].open("rb")
        else:
            raise NotFound(f"the draft has no file {name!r:.100}")
        with file:
            file.seek(offset)
            return file.read(size)
