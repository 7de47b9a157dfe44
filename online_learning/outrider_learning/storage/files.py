"""Reads and writes one namespace's files in a checkpoint store, at any fsspec URL."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError

from outrider.errors import first_line
from outrider_learning.config import Storage
from outrider_learning.errors import BadCheckpoint, LearningError, StoreAbsent, Unavailable
from outrider_learning.private_folder import make_private_folder
from outrider_learning.storage.folders import mark_in_use, remove_abandoned
from outrider_learning.storage.locations import UNKNOWN_STORE, store_location, without_credentials

MARKERS = "deployments"  # the folder whose files show that a store is present; see deployment/copies.py

Document = TypeVar("Document", bound=BaseModel)


class StoreFiles:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._url = storage.store_url
        self._namespace = storage.namespace
        self._marker = storage.store_marker
        self.location = store_location(storage.store_url, storage.state_dir)

    def require_present(self) -> None:
        if self._marker == UNKNOWN_STORE:
            raise StoreAbsent(
                "some of this state's drafts or hidden states are in no known checkpoint store; give that store as "
                f"--checkpoint-store once, or if it is gone for good, run `outrider forget {UNKNOWN_STORE}`"
            )
        if self._marker and not self._entries(f"{self._root}/{MARKERS}", may_be_absent=True).get(
            f"{self._marker}.json"
        ):
            raise StoreAbsent(
                f"the checkpoint store {without_credentials(self._url)} is not in its place; "
                f"put it back, or if it is gone for good, run `outrider forget {self.location}`"
            )

    def remove_partial_files(self) -> None:
        """Deletes the half-written files of processes that were killed."""
        if self._is_local:
            with self._translating_errors():
                for folders in glob.escape(f"{self._root}/{MARKERS}"), f"{glob.escape(self._path())}/*":
                    # Path.glob would raise if another process deleted a checkpoint's folder meanwhile.
                    remove_abandoned(map(Path, glob.glob(f"{folders}/*.part")))  # noqa: PTH207

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        files, root = fsspec.url_to_fs(self._url)
        return files, root.rstrip("/")

    @property
    def _files(self) -> Any:
        return self._opened[0]

    @property
    def _root(self) -> str:
        with self._translating_errors():
            return self._opened[1]

    @property
    def _is_local(self) -> bool:
        with self._translating_errors():
            return bool(getattr(self._files, "local_file", False)) and "file" in self._files.protocol

    def _path(self, *parts: str) -> str:
        return "/".join([self._root, self._namespace, *parts])

    def _entries(self, folder: str, *, may_be_absent: bool = False) -> dict[str, dict[str, Any]]:
        """Returns the folder's entries by name. An empty listing raises StoreAbsent if the whole store is missing."""
        entries = []
        with self._translating_errors(), suppress(FileNotFoundError):
            self._files.invalidate_cache()
            entries = self._files.ls(folder, detail=True)
        if not entries and not may_be_absent:
            self.require_present()
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}

    def _list(self, pattern: str, folder: str) -> list[str]:
        return [name for name in self._entries(folder) if re.fullmatch(pattern, name)]

    def _remove(self, path: str) -> None:
        """One file at a time, because s3fs drops the errors of a bulk delete."""
        with self._translating_errors(), suppress(FileNotFoundError):
            self._files.rm_file(path)

    def _read_json(self, path: str, kind: type[Document]) -> Document:
        with self._translating_errors():
            try:
                return kind.model_validate_json(self._files.cat_file(path))
            except ValidationError as error:
                raise Unavailable(f"{path} is damaged, or from a later release; move it away") from error

    def _write_json(self, folder: str, name: str, document: BaseModel) -> None:
        with self._translating_errors(), self._creating(folder, name) as file:
            file.write(document.model_dump_json().encode())

    @contextmanager
    def _creating(self, folder: str, name: str) -> Iterator[IO[bytes]]:
        """Yields a file to write, which appears whole or not at all, as in an object store."""
        self.require_present()
        if not self._is_local:
            if not self._files.async_impl:  # on an object store, `makedirs` would try to create the bucket
                self._files.makedirs(folder, exist_ok=True)
            with self._files.open(f"{folder}/{name}", "wb") as file:
                yield file
            return
        make_private_folder(Path(folder))
        with tempfile.NamedTemporaryFile(dir=folder, prefix=f"{name}.", suffix=".part", delete=False) as file:
            try:
                mark_in_use(file.fileno())
                yield file.file
                file.flush()
                os.fsync(file.fileno())
                Path(file.name).replace(f"{folder}/{name}")
            finally:
                Path(file.name).unlink(missing_ok=True)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except BadCheckpoint:
            self.require_present()
            raise
        except LearningError:
            raise
        except Exception as error:  # each file system has errors of its own
            raise Unavailable(f"the checkpoint store {without_credentials(self._url)}: {first_line(error)}") from error
