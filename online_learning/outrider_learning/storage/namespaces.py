"""Opens the state of any namespace, including those of models that are no longer served."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from outrider_learning.config import Storage
from outrider_learning.log.sqlite import LOG_FILE, SqliteLog
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.storage.replay_schema import BUFFER_FILE

UNLIMITED = 1 << 62


def local_databases(storage: Storage, namespaces: Iterable[str] | None = None) -> Iterator[SqliteLog | ReplayBuffer]:
    for name in storage.local_namespaces() if namespaces is None else namespaces:
        local = open_namespace(storage, name)
        if (local.folder / LOG_FILE).exists():
            yield SqliteLog(local)
        if (local.folder / BUFFER_FILE).exists():
            yield ReplayBuffer(local)


def open_namespace(storage: Storage, name: str) -> Storage:
    """Returns a namespace's storage. Size limits make room for new requests, so only the served models have them."""
    if name == storage.namespace:
        return storage
    return replace(storage.for_namespace(name), retention_bytes=UNLIMITED, features_bytes=UNLIMITED)
