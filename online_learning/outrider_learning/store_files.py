"""One namespace's files at any fsspec URL."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from outrider.errors import first_line
from outrider_learning.config import Storage
from outrider_learning.errors import LearningError, Unavailable
from outrider_learning.folders import make_private_folder


class StoreFiles:
    def __init__(self, storage: Storage) -> None:
        self._url = storage.store_url
        self._namespace = storage.namespace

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
        with self._explaining_errors():
            return self._opened[1]

    @property
    def _is_local(self) -> bool:
        return bool(getattr(self._files, "local_file", False)) and "file" in self._files.protocol

    def _path(self, *parts: str) -> str:
        return "/".join([self._root, self._namespace, *parts])

    def _list(self, pattern: str, folder: str) -> list[str]:
        with self._explaining_errors(), suppress(FileNotFoundError):
            self._files.invalidate_cache()
            names = (path.rstrip("/").rpartition("/")[2] for path in self._files.ls(folder, detail=False))
            return [name for name in names if re.fullmatch(pattern, name)]
        return []

    @contextmanager
    def _creating(self, folder: str, name: str) -> Iterator[IO[bytes]]:
        """The file appears whole or not at all, as in an object store."""
        if not self._is_local:
            self._files.makedirs(folder, exist_ok=True)
            with self._files.open(f"{folder}/{name}", "wb") as file:
                yield file
            return
        make_private_folder(Path(folder))
        with tempfile.NamedTemporaryFile(dir=folder, prefix=f"{name}.", suffix=".part", delete=False) as file:
            try:
                yield file.file
                file.flush()
                os.fsync(file.fileno())
                Path(file.name).replace(f"{folder}/{name}")
            finally:
                Path(file.name).unlink(missing_ok=True)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except LearningError:
            raise
        except Exception as error:  # each file system has errors of its own
            raise Unavailable(f"the checkpoint store: {first_line(error)}") from error
