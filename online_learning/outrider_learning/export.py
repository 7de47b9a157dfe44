"""A version as a model folder in the hub's format: its own weights, and the base draft's other files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from outrider.hub import companion_files, weight_files
from outrider_learning.errors import NotFound
from outrider_learning.registry.registry import Registry
from outrider_learning.store import WEIGHTS_FILE

_CHUNK_BYTES = 1 << 20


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

    def read(self, name: str) -> Iterator[bytes]:
        if self._version and name == WEIGHTS_FILE:
            return _chunks(self._store.open(self._version.version, name))
        if name not in self._base_files:
            raise NotFound(f"the draft has no file {name!r:.100}")
        return _chunks(self._base_files[name].open("rb"))


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
