"""A version as a model folder in the hub's format: its own weights and config, and the base draft's other files."""

from dataclasses import dataclass

from outrider.hub import companion_files, weight_files
from outrider.lineage import MODEL, split_lineage
from outrider_learning.config import Bases
from outrider_learning.errors import NotFound
from outrider_learning.registry.registry import Registry
from outrider_learning.store import CONFIG_FILE, FILES, WEIGHTS_FILE


@dataclass(frozen=True)
class ExportedFile:
    name: str
    sha256: str | None = None  # of learned weights


class Export:
    def __init__(self, registry: Registry, bases: Bases, name: str, lineage: str) -> None:
        """`lineage` matters only for the base."""
        drafts = registry.read().drafts
        drafts.require_stored(name)
        self._store = registry.store
        self._version = version = drafts.resolve(lineage, name)
        drafter, _ = split_lineage(version.lineage if version else lineage)
        base = bases.get(drafter)
        if base is None and (version is None or drafter == MODEL):
            raise NotFound(f"the {drafter} drafter has no base weights on this server")
        files = companion_files(base) if base else []
        if version:  # its weights are in one file, whether or not the base's are
            files = [file for file in files if file.name not in FILES and not file.name.endswith(".index.json")]
        elif base:
            files += weight_files(base)
        self._base_files = {file.name: file for file in files}

    def list_files(self) -> list[ExportedFile]:
        learned = (
            [ExportedFile(CONFIG_FILE), ExportedFile(WEIGHTS_FILE, self._version.checksum)] if self._version else []
        )
        return [*map(ExportedFile, self._base_files), *learned]

    def read(self, name: str, offset: int, size: int) -> bytes:
        if self._version and name in FILES:
            file = self._store.open(self._version.version, name)
        elif name in self._base_files:
            file = self._base_files[name].open("rb")
        else:
            raise NotFound(f"the draft has no file {name!r:.100}")
        with file:
            file.seek(offset)
            return file.read(size)
