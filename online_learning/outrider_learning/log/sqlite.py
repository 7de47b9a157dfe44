"""The query log of one machine: a queue, from which a consumed record is deleted."""

import time
from collections.abc import Sequence

from outrider_learning.config import Storage
from outrider_learning.database import Database, used_bytes
from outrider_learning.log.base import MAX_BATCH, MAX_RECORD_BYTES
from outrider_learning.log.record import Record, encode

LOG_FILE = "log.sqlite"
_SCHEMA = (
    "CREATE TABLE log (position INTEGER PRIMARY KEY AUTOINCREMENT, created REAL, tenant TEXT, payload BLOB)",
    "CREATE INDEX log_by_age ON log (created)",
)


class SqliteLog:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._database = Database(storage.folder / LOG_FILE, 1, _SCHEMA)
        self._uncommitted: list[tuple[int, bytes]] = []

    def append(self, records: Sequence[Record]) -> int:
        rows = [(record.created, record.tenant, encode(record, MAX_RECORD_BYTES)) for record in records]
        with self._database.writing() as connection:
            connection.executemany("INSERT INTO log (created, tenant, payload) VALUES (?, ?, ?)", rows)
            num_evicted = 0
            while used_bytes(connection) > self._storage.retention_bytes:
                if not connection.execute("DELETE FROM log WHERE position = (SELECT min(position) FROM log)").rowcount:
                    break
                num_evicted += 1
        return num_evicted

    def read(self) -> list[bytes]:
        with self._database.reading() as connection:
            query = "SELECT position, CAST(payload AS BLOB) FROM log ORDER BY position LIMIT ?"
            self._uncommitted = connection.execute(query, [MAX_BATCH]).fetchall()
        return [payload for _, payload in self._uncommitted]

    def commit(self) -> None:
        if self._uncommitted:
            with self._database.writing() as connection:
                connection.execute("DELETE FROM log WHERE position <= ?", [self._uncommitted[-1][0]])
            self._uncommitted = []

    def lag(self) -> int:
        with self._database.reading() as connection:
            return int(connection.execute("SELECT count(*) FROM log").fetchone()[0])

    def close(self) -> None:
        self._uncommitted = []

    def expire(self) -> None:
        with self._database.writing() as connection:
            connection.execute("DELETE FROM log WHERE created < ?", [time.time() - self._storage.retention_seconds])

    def wipe_free_pages(self) -> None:
        self._database.wipe_free_pages()

    def count_for_tenant(self, tenant: str) -> int:
        with self._database.reading() as connection:
            return int(connection.execute("SELECT count(*) FROM log WHERE tenant = ?", [tenant]).fetchone()[0])

    def erase(self, tenant: str, until: float) -> int:
        """Deletes the tenant's records up to a time, and returns their number."""
        with self._database.writing() as connection:
            return connection.execute("DELETE FROM log WHERE tenant = ? AND created <= ?", [tenant, until]).rowcount
