"""The records that the trainer keeps: the replay buffer, and the held-out set within it."""

import copy
import json
import random
import sqlite3
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from outrider.names import HEADS, MODEL, split_lineage
from outrider_learning.config import Storage
from outrider_learning.database import used_bytes
from outrider_learning.log.record import Record
from outrider_learning.storage import backlog
from outrider_learning.storage.replay_schema import buffer_database

_HELD_OUT_ONE_IN = 8
_LISTED_DOMAINS = 64
_REMEMBERED_IDS = 200_000  # of records that were evicted, so that they too count once
_ID_BYTES = 100
_REMEMBERED_ANSWERS = 4096
_TURN_BYTES = 8 << 20  # the weight that one transaction of an expiry removes
_PAUSE_S = 0.12  # SQLite keeps no queue for its lock: whoever waits looks again every 0.1 s
_INSERT = """
    INSERT OR IGNORE INTO records
    SELECT :id, :tenant, :created, :arrived, :prompt, :held_out, :draft_version, :domain, :has_features, :payload
    WHERE NOT EXISTS (SELECT 1 FROM evicted WHERE id = :id)
      AND NOT EXISTS (SELECT 1 FROM purges WHERE tenant = :tenant AND until >= :created)"""
_REMOVE_OLD = "DELETE FROM records WHERE rowid = (SELECT rowid FROM records WHERE created < ? LIMIT 1)"
_HEAVIEST = "SELECT tenant, slots FROM holders ORDER BY weight DESC LIMIT 1"
_EVICT = "DELETE FROM records WHERE rowid = (SELECT row FROM slots WHERE tenant = ? AND slot = ?) RETURNING id"
# One record for each prompt, and the tenants in turn, so that neither repeats nor a heavy user crowd out the rest.
_CHOOSE = """
    WITH latest AS (SELECT rowid AS row, tenant, max(arrived) AS arrived FROM records WHERE {where} GROUP BY prompt),
    chosen AS (
        SELECT row FROM latest ORDER BY row_number() OVER (PARTITION BY tenant ORDER BY {order}), random() LIMIT ?)
    SELECT payload FROM records JOIN chosen ON records.rowid = chosen.row"""
_NEWEST = "arrived DESC, row DESC"


@dataclass(frozen=True)
class Contents:
    records: int
    held_out: int
    size_bytes: int
    tenants: dict[str, int]
    domains: dict[str, int]  # the busiest, first to last


def is_held_out(record: Record) -> bool:
    """By the prompt alone, so that a repeated prompt is never on both sides, even after the buffer is lost."""
    return record.prompt_digest[0] % _HELD_OUT_ONE_IN == 0


def _served_by(version: str | None, since: float) -> tuple[str, list[Any]]:
    """Records name only the main drafter's version. None stands for any."""
    if version is None:
        return "held_out IN (0, 1) AND arrived > ?", [since]
    return "draft_version = ? AND arrived > ?", [version, since]


def _weight(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT weight FROM load").fetchone()[0])


class _Answers:
    """The results of queries at one revision of one file."""

    def __init__(self) -> None:
        self._revision: object = None
        self._rows: dict[tuple[Any, ...], list[Any]] = {}

    def at(self, revision: object) -> dict[tuple[Any, ...], list[Any]]:
        if revision != self._revision or len(self._rows) > _REMEMBERED_ANSWERS:
            self._revision, self._rows = revision, {}
        return self._rows


class ReplayBuffer:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._database = buffer_database(storage.folder)
        self._lineage = MODEL
        self._scope: tuple[str, list[Any]] = ("", [])
        self._consent: tuple[str, list[Any]] = ("", [])
        self._answers = _Answers()
        self._counts: dict[tuple[Any, ...], list[Any]] | None = None

    def of(self, lineage: str) -> Self:
        """A view whose choices and counts are of the records that this lineage can learn from."""
        view, (drafter, domain) = copy.copy(self), split_lineage(lineage)
        conditions, values = " AND has_features" if drafter in HEADS else "", []
        if domain:
            conditions, values = f"{conditions} AND domain = ?", [domain]
        view._lineage, view._scope = lineage, (conditions, values)
        return view

    def among(self, tenants: Collection[str]) -> Self:
        """A view whose choices and counts are of these tenants' records alone."""
        view = copy.copy(self)
        # The plus keeps SQLite on the indexes that spare it the payloads.
        view._consent = " AND +tenant IN (SELECT value FROM json_each(?))", [json.dumps(sorted(tenants))]
        return view

    def remembering(self) -> Self:
        """A view for use at once, which repeats its earlier counts unless a record has changed since."""
        view = copy.copy(self)
        view._counts = self._answers.at(self._query("SELECT name, number FROM identity, revision"))
        return view

    def name(self) -> str:
        """New with each file, so that a lost buffer is refilled from Kafka rather than resumed at its offsets."""
        return str(self._query("SELECT name FROM identity")[0][0])

    def add(self, entries: Sequence[tuple[Record, bytes]]) -> list[Record]:
        """Takes records with their payloads. Returns those that were new, and are now on disk."""
        added = []
        with self._database.writing() as connection:
            arrived, weight_before = time.time(), _weight(connection)
            for record, payload in entries:
                row = {
                    "id": record.id,
                    "tenant": record.tenant,
                    "created": record.created,
                    "arrived": arrived,
                    "prompt": record.prompt_digest,
                    "held_out": is_held_out(record),
                    "draft_version": record.trace.draft_version,
                    "domain": record.trace.domain,
                    "has_features": record.has_features,
                    "payload": payload,
                }
                if (
                    record.created > arrived - self._storage.retention_seconds
                    and connection.execute(_INSERT, row).rowcount
                ):
                    added.append(record)
            self._evict(connection, weight_before)  # a limit that was lowered is left to `expire`
        return added

    def expire(self) -> None:
        """Removes what is too old or too much, in short transactions between which others can use the file."""
        while True:
            with self._database.writing() as connection:
                floor = _weight(connection) - _TURN_BYTES
                self._remove_old(connection, floor)
                self._evict(connection, floor)
                if _weight(connection) > floor:
                    return
            time.sleep(_PAUSE_S)

    def forget_features(self, before: float) -> None:
        """Their shards have made room for newer ones, so heads must not draw these records."""
        with self._database.writing() as connection:
            connection.execute("UPDATE records SET has_features = 0 WHERE created < ? AND has_features", [before])

    def erase(self, tenant: str, until: float) -> int:
        """Also bars the tenant's records up to that time from ever being added."""
        with self._database.writing() as connection:
            bar = "INSERT INTO purges VALUES (?1, ?2) ON CONFLICT DO UPDATE SET until = ?2 WHERE until < ?2"
            if not connection.execute(bar, [tenant, until]).rowcount:  # the bar has kept such records out
                return 0
            return connection.execute("DELETE FROM records WHERE tenant = ? AND created <= ?", [tenant, until]).rowcount

    def take(self, learned_until: float, rejected: Collection[float], now: float, limit: int) -> backlog.Taken:
        """A job's part of what the lineage has yet to learn. `rejected` are the starts of its jobs that ended so."""
        with self._database.writing() as connection:
            waiting = backlog.Backlog(connection, self._lineage)
            waiting.settle(learned_until, rejected)
            waiting.extend(self._scope, learned_until, now)  # a tenant's records wait while it has opted out
            return waiting.take(self._usable, limit, now)

    def replay(self, until: float, limit: int) -> list[bytes]:
        where = f"held_out = 0 AND arrived <= ? AND NOT {backlog.IS_WAITING}"
        return self._choose(where, [until, self._lineage, until], "random()", limit)

    def held_out(self, limit: int) -> list[bytes]:
        return self._choose("held_out = 1", [], _NEWEST, limit)

    def outside(self, domain: str, limit: int) -> list[bytes]:
        return self._choose("held_out = 0 AND domain != ?", [domain], "random()", limit)

    def served_by(self, version: str | None, since: float, limit: int) -> list[bytes]:
        return self._choose(*_served_by(version, since), _NEWEST, limit)

    def count_since(self, since: float, limit: int) -> int:
        return self._count("held_out IN (0, 1) AND arrived > ?", [since], limit)

    def had_prompt(self, record: Record, until: float) -> bool:
        """Of any tenant, because an earlier job may have learned it from one that has opted out since."""
        query = f"SELECT 1 FROM records WHERE held_out = 0 AND arrived <= ? AND prompt = ?{self._scope[0]} LIMIT 1"
        return bool(self._query(query, until, record.prompt_digest, *self._scope[1]))

    def count_served_by(self, version: str | None, since: float, limit: int) -> int:
        return self._count(*_served_by(version, since), limit)

    def wipe_free_pages(self) -> None:
        self._database.wipe_free_pages()

    def count_of(self, tenant: str) -> int:
        return self.contents().tenants.get(tenant, 0)

    def contents(self) -> Contents:
        view = self.remembering()
        tenants = dict(view._recall("SELECT name, records FROM totals WHERE kind = 'tenant'"))
        held_out = dict(view._recall("SELECT name, records FROM totals WHERE kind = 'held_out'")).get(1, 0)
        busiest = "SELECT name, records FROM totals WHERE kind = 'domain' AND name > '' ORDER BY 2 DESC LIMIT ?"
        domains = dict(view._recall(busiest, _LISTED_DOMAINS))
        with self._database.reading() as connection:
            return Contents(sum(tenants.values()), held_out, used_bytes(connection), tenants, domains)

    def _remove_old(self, connection: sqlite3.Connection, floor: int) -> None:
        """Stops early once the weight is down to `floor`."""
        oldest = time.time() - self._storage.retention_seconds
        while _weight(connection) > floor and connection.execute(_REMOVE_OLD, [oldest]).rowcount:
            pass

    def _evict(self, connection: sqlite3.Connection, floor: int) -> None:
        """From whoever holds the most, and at random, so that old traffic thins out rather than vanishes.

        Stops early once the weight is down to `floor`.
        """
        limit = self._storage.retention_bytes
        num_ids = min(_REMEMBERED_IDS, limit // (10 * _ID_BYTES))  # at most a tenth of the room
        while _weight(connection) > max(floor, limit - num_ids * _ID_BYTES):
            tenant, num_slots = connection.execute(_HEAVIEST).fetchone()
            evicted = connection.execute(_EVICT, [tenant, random.randrange(num_slots)]).fetchall()
            connection.executemany("INSERT OR IGNORE INTO evicted VALUES (?)", evicted)
        connection.execute("DELETE FROM evicted WHERE rowid <= (SELECT max(rowid) FROM evicted) - ?", [num_ids])

    @property
    def _usable(self) -> tuple[str, list[Any]]:
        return self._scope[0] + self._consent[0], self._scope[1] + self._consent[1]

    def _choose(self, where: str, values: list[Any], order: str, limit: int) -> list[bytes]:
        query = _CHOOSE.format(where=where + self._usable[0], order=order)
        return [payload for (payload,) in self._query(query, *values, *self._usable[1], limit)]

    def _count(self, where: str, values: list[Any], limit: int) -> int:
        query = f"SELECT count(*) FROM (SELECT DISTINCT prompt FROM records WHERE {where}{self._usable[0]} LIMIT ?)"
        return int(self._recall(query, *values, *self._usable[1], limit)[0][0])

    def _recall(self, query: str, *values: Any) -> list[Any]:
        if self._counts is None:
            return self._query(query, *values)
        if (key := (query, *values)) not in self._counts:
            self._counts[key] = self._query(query, *values)
        return self._counts[key]

    def _query(self, query: str, *values: Any) -> list[Any]:
        with self._database.reading() as connection:
            return connection.execute(query, values).fetchall()
