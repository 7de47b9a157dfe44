"""Checkpoints at any fsspec URL. A checkpoint is complete once its manifest is written, and never changes after.

NAMESPACE/v3/{config.json, model.safetensors, manifest.json}
NAMESPACE/decisions/EPOCH.json
NAMESPACE/features/ (see features.py)
purges/ID.json
"""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Literal, TypeVar, cast

from pydantic import BaseModel, ValidationError

from outrider_learning.errors import BadCheckpoint, Unavailable
from outrider_learning.folders import temporary_folder
from outrider_learning.registry.drafts import Drafts, Version
from outrider_learning.store_files import StoreFiles

FILES = CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_MANIFEST = "manifest.json"
_CHUNK_BYTES = 32 << 20

Document = TypeVar("Document", bound=BaseModel)


class _Manifest(BaseModel):
    format_version: Literal[1] = 1
    namespace: str
    checksums: dict[str, str]
    draft: Version


class _Decisions(BaseModel):
    format_version: Literal[1] = 1
    drafts: Drafts


class _Purge(BaseModel):
    format_version: Literal[1] = 1
    tenant: str
    until: float


class CheckpointStore(StoreFiles):
    def put(self, version: Version, folder: Path) -> None:
        checksums = {}
        with self._explaining_errors():
            for name in FILES:
                with (folder / name).open("rb") as source, self._creating(self._path(version.version), name) as target:
                    checksums[name] = _copy(source, target)
            manifest = _Manifest(namespace=self._namespace, checksums=checksums, draft=version)
            with self._creating(self._path(version.version), _MANIFEST) as target:
                target.write(manifest.model_dump_json(indent=1).encode())

    @contextmanager
    def fetch(self, version: Version, downloads: Path, pause: Callable[[], object] = lambda: None) -> Iterator[Path]:
        """A local folder with the version's files, checked. `pause` is called between pieces of the work."""
        name = version.version
        with self._explaining_errors():
            place = nullcontext(self._path(name)) if self._is_local else temporary_folder(downloads)
        with place as folder:
            with self._explaining_errors():
                manifest = self._read_manifest(name)
                for file in FILES:
                    expected = version.checksum if file == WEIGHTS_FILE else manifest.checksums.get(file)
                    if self._download(name, file, None if self._is_local else Path(folder), pause) != expected:
                        raise BadCheckpoint(f"{name} is damaged: the checksum of its {file} is wrong")
            yield Path(folder)

    def open(self, name: str, file: str) -> IO[bytes]:
        with self._explaining_errors():
            try:
                return cast(IO[bytes], self._files.open(self._path(name, file), "rb"))
            except FileNotFoundError as error:
                raise BadCheckpoint(f"{name} is damaged: its {file} is missing") from error

    def delete(self, name: str) -> None:
        with self._explaining_errors():
            for path in (self._path(name, _MANIFEST), self._path(name)):  # so that half of it never looks complete
                with suppress(FileNotFoundError):
                    self._files.rm(path, recursive=True)

    def list_versions(self) -> list[str]:
        """Oldest first, complete or not."""
        return sorted(self._list(r"v\d+", self._path()), key=lambda name: int(name[1:]))

    def list_namespaces(self) -> list[str]:
        return self._list(r"\w+-\w+", self._root)

    def read_manifests(self) -> list[Version]:
        versions = []
        for name in self.list_versions():
            with suppress(BadCheckpoint), self._explaining_errors():
                versions.append(self._read_manifest(name).draft)
        return versions

    def write_decisions(self, drafts: Drafts) -> None:
        """A file for each epoch, because two writers of one file could finish in the wrong order."""
        with self._explaining_errors():
            with self._creating(self._path("decisions"), f"{drafts.epoch:010}.json") as target:
                target.write(_Decisions(drafts=drafts).model_dump_json().encode())
            for name in self._list_decisions()[1:]:
                with suppress(FileNotFoundError):
                    self._files.rm(self._path("decisions", name))

    def read_decisions(self) -> Drafts | None:
        while names := self._list_decisions():
            try:
                return self._read_json(self._path("decisions", names[0]), _Decisions).drafts
            except Unavailable:
                if self._list_decisions() == names:  # or a newer one has just replaced it
                    raise
        return None

    def write_purge(self, tenant: str, until: float) -> None:
        """Outside any namespace: a model that is first served later would read the same records from Kafka."""
        with self._explaining_errors(), self._creating(f"{self._root}/purges", f"{uuid.uuid4().hex}.json") as target:
            target.write(_Purge(tenant=tenant, until=until).model_dump_json().encode())

    def read_purges(self) -> dict[str, float]:
        """Each tenant's latest."""
        paths = [f"{self._root}/purges/{name}" for name in self._list(r"\w+\.json", f"{self._root}/purges")]
        purges = sorted((self._read_json(path, _Purge) for path in paths), key=lambda purge: purge.until)
        return {purge.tenant: purge.until for purge in purges}

    def _list_decisions(self) -> list[str]:
        return sorted(self._list(r"\d+\.json", self._path("decisions")), reverse=True)

    def _read_json(self, path: str, kind: type[Document]) -> Document:
        with self._explaining_errors():
            try:
                return kind.model_validate_json(self._files.cat_file(path))
            except ValidationError as error:
                raise Unavailable(f"{path} is damaged, or from a later release; move it away") from error

    def _read_manifest(self, name: str) -> _Manifest:
        try:
            manifest = _Manifest.model_validate_json(self._files.cat_file(self._path(name, _MANIFEST)))
        except (FileNotFoundError, ValidationError) as error:
            raise BadCheckpoint(f"{name} is incomplete: its manifest is missing or unreadable") from error
        if (manifest.namespace, manifest.draft.version) != (self._namespace, name):
            raise BadCheckpoint(f"{name} holds {manifest.draft.version} of the models {manifest.namespace}")
        return manifest

    def _download(self, name: str, file: str, folder: Path | None, pause: Callable[[], object]) -> str:
        with self.open(name, file) as source, (folder / file).open("wb") if folder else nullcontext() as target:
            return _copy(source, target, pause)


def _copy(source: IO[bytes], target: IO[bytes] | None, pause: Callable[[], object] = lambda: None) -> str:
    """Returns the SHA-256 of what it read."""
    digest = hashlib.sha256()
    while chunk := source.read(_CHUNK_BYTES):
        digest.update(chunk)
        if target:
            target.write(chunk)
        pause()
    return digest.hexdigest()
