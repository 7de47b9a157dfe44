"""Stores one shared document with compare-and-set, in SQLite or in Redis."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, cast

from outrider.errors import first_line
from outrider_learning.config import Storage
from outrider_learning.database import Database
from outrider_learning.errors import Unavailable

REGISTRY_FILE = "registry.sqlite"
_REDIS_TIMEOUT_S = 2
_COMPARE_AND_SET = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1"""


class RegistryBackend(Protocol):
    def get(self) -> bytes:
        """Returns the document, or empty bytes if it was never set."""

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

    def compare_and_set(self, expected: bytes, value: bytes) -> bool:
        with self._database.writing() as connection:
            query = f"UPDATE {self._table} SET document = ? WHERE CAST(document AS BLOB) = ?"
            return connection.execute(query, [value, expected]).rowcount == 1


class RedisBackend:
    def __init__(self, url: str, key: str) -> None:
        import redis  # slow to import

        # A client made from a URL never retries, so no write is applied twice behind the caller's back.
        self._client = redis.Redis.from_url(
            url, socket_timeout=_REDIS_TIMEOUT_S, socket_connect_timeout=_REDIS_TIMEOUT_S, protocol=2
        )
        self._errors = (redis.RedisError, OSError)
        self._key = key

    def __str__(self) -> str:
        return f"the Redis key {self._key}"

    def get(self) -> bytes:
        with self._translating_errors():
            return cast(bytes | None, self._client.get(self._key)) or b""

    def compare_and_set(self, expected: bytes, value: bytes) -> bool:
        with self._translating_errors():
            return bool(self._client.eval(_COMPARE_AND_SET, 1, self._key, expected, value))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise Unavailable(f"Redis: {first_line(error)}") from error
