"""A private, versioned SQLite file that several processes share."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from outrider.errors import first_line
from outrider_learning.errors import Unavailable
from outrider_learning.private_folder import make_private_folder

_BUSY_TIMEOUT_S = 10
_FILLED_PAGES = 4096


@dataclass(frozen=True)
class Database:
    """Opens a connection for each use, so any thread may call, and a file that was removed is created again."""

    path: Path
    format_version: int
    schema: Sequence[str]  # the statements that create format 1
    upgrades: Mapping[int, Sequence[str]] = field(default_factory=dict)  # keyed by the format that they upgrade to

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        try:
            make_private_folder(self.path.parent)
            if not self.path.exists():  # closing any descriptor of a file drops the process's locks on it
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_S, isolation_level=None)) as connection:
                self._prepare(connection)
                yield connection
        except (sqlite3.Error, OSError) as error:
            is_damaged = getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            advice = "; move it away, and a new one is made" if is_damaged else ""
            raise Unavailable(f"cannot use {self.path}: {first_line(error)}{advice}") from error

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Yields a connection in one transaction, which is on disk when the block ends."""
        with self.reading() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def wipe_free_pages(self) -> None:
        """Overwrites the free pages with zeros, by filling them with tables that are then dropped.

        A rollback does not restore the free pages that its transaction wrote, so a crash leaves users' text in them.
        """
        with self.writing() as connection:
            page_size, tables = _pragma(connection, "page_size"), list[str]()
            while _pragma(connection, "freelist_count"):
                tables.append(table := f"filler_{len(tables)}")
                connection.execute(f"CREATE TABLE {table} (zeros BLOB)")
                # A table's root page holds nearly a page of the row. An overflow page holds its size less 4 bytes.
                num_pages = 1 + min(_pragma(connection, "freelist_count"), _FILLED_PAGES)
                connection.execute(f"INSERT INTO {table} VALUES (zeroblob(?))", [num_pages * (page_size - 4) - 100])
            for table in tables:
                connection.execute(f"DROP TABLE {table}")

    def _prepare(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA secure_delete = ON")  # what is deleted must not linger in a free page
        [found] = connection.execute("PRAGMA user_version").fetchone()
        if 0 <= found < self.format_version:
            connection.execute("BEGIN IMMEDIATE")
            [found] = connection.execute("PRAGMA user_version").fetchone()  # another process may have been first
            while found < self.format_version:
                found += 1
                for statement in self.schema if found == 1 else self.upgrades[found]:
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {found}")
            connection.commit()
        if found != self.format_version:
            raise Unavailable(f"{self.path} has format {found}; this release reads format {self.format_version}")


def used_bytes(connection: sqlite3.Connection) -> int:
    names = ("page_count", "freelist_count", "page_size")
    pages, free_pages, page_size = (_pragma(connection, name) for name in names)
    return (pages - free_pages) * page_size


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])
