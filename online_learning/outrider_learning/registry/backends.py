"""Stores one shared document with compare-and-set, in SQLite or in Redis."""

from pathlib import Path
from typing import Protocol, cast

from outrider_learning.config import Storage
from outrider_learning.database import Database
from outrider_learning.storage.redis_client import RedisClient

REGISTRY_FILE = "registry.sqlite"
_COMPARE_AND_SET = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1"""


class RegistryBackend(Protocol):
    def get(self) -> bytes:
        """Returns the document, or empty bytes if it was never set."""

    def get_head(self, size: int) -> bytes:
        """Returns the document's first bytes."""

    def compare_and_set(self, expected: bytes, value: bytes) -> bool: ...


def open_registry_backend(storage: Storage) -> RegistryBackend:
    if storage.redis_url:
        return RedisBackend(storage.redis_url, f"outrider:{storage.namespace}:registry")
    return SqliteBackend(storage.folder / REGISTRY_FILE, "registry")


class SqliteBackend:
    def __init__(self, path: Path, table: str) -> None:
        self._table = table
        self._database = Database(
            path, 1, [f"CREATE TABLE {table} (document BLOB)", f"INSERT INTO {table} VALUES (x'')"]
        )

    def __str__(self) -> str:
        return str(self._database.path)

    def get(self) -> bytes:
        with self._database.reading() as connection:
            return bytes(connection.execute(f"SELECT CAST(document AS BLOB) FROM {self._table}").fetchone()[0])

    def get_head(self, size: int) -> bytes:
        with (
            self._database.reading() as connection,
            connection.blobopen(self._table, "document", 1, readonly=True) as document,  # of the only row
        ):
            return document.read(size)

    def compare_and_set(self, expected: bytes, value: bytes) -> bool:
        with self._database.writing() as connection:
            query = f"UPDATE {self._table} SET document = ? WHERE CAST(document AS BLOB) = ?"
            return connection.execute(query, [value, expected]).rowcount == 1


class RedisBackend:
    def __init__(self, url: str, key: str) -> None:
        self._redis = RedisClient(url)
        self._key = key

    def __str__(self) -> str:
        return f"the Redis key {self._key}"

    def get(self) -> bytes:
        with self._redis.calling() as client:
            return cast(bytes | None, client.get(self._key)) or b""

    def get_head(self, size: int) -> bytes:
        with self._redis.calling() as client:
            return cast(bytes, client.getrange(self._key, 0, size - 1))

    def compare_and_set(self, expected: bytes, value: bytes) -> bool:
        with self._redis.calling() as client:
            return bool(client.eval(_COMPARE_AND_SET, 1, self._key, expected, value))
