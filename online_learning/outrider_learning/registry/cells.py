"""Where the registry's document lives: one value with compare-and-set, in SQLite or in Redis."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, cast

from outrider.errors import first_line
from outrider_learning.config import Storage
from outrider_learning.database import Database
from outrider_learning.errors import Unavailable

_REDIS_TIMEOUT_S = 2
_COMPARE_AND_SET = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1"""


class Cell(Protocol):
    def get(self) -> bytes:
        """Empty if nothing was ever set."""

    def compare_and_set(self, expected: bytes, value: bytes) -> bool: ...


def open_cell(storage: Storage) -> Cell:
    return RedisCell(storage.redis_url, storage.namespace) if storage.redis_url else SqliteCell(storage)


class SqliteCell:
    def __init__(self, storage: Storage) -> None:
        schema = ["CREATE TABLE registry (document BLOB)", "INSERT INTO registry VALUES (x'')"]
        self._database = Database(storage.folder / "registry.sqlite", 1, schema)

    def get(self) -> bytes:
        with self._database.reading() as connection:
            return bytes(connection.execute("SELECT CAST(document AS BLOB) FROM registry").fetchone()[0])

    def compare_and_set(self, expected: bytes, value: bytes) -> bool:
        with self._database.writing() as connection:
            query = "UPDATE registry SET document = ? WHERE CAST(document AS BLOB) = ?"
            return connection.execute(query, [value, expected]).rowcount == 1


class RedisCell:
    def __init__(self, url: str, namespace: str) -> None:
        import redis  # slow to import

        # A client made from a URL never retries, so no write is applied twice behind the caller's back.
        self._client = redis.Redis.from_url(
            url, socket_timeout=_REDIS_TIMEOUT_S, socket_connect_timeout=_REDIS_TIMEOUT_S, protocol=2
        )
        self._errors = (redis.RedisError, OSError)
        self._key = f"outrider:{namespace}:registry"

    def get(self) -> bytes:
        with self._explaining_errors():
            return cast(bytes | None, self._client.get(self._key)) or b""

    def compare_and_set(self, expected: bytes, value: bytes) -> bool:
        with self._explaining_errors():
            return bool(self._client.eval(_COMPARE_AND_SET, 1, self._key, expected, value))

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise Unavailable(f"Redis: {first_line(error)}") from error
