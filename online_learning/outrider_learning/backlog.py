"""The records that a lineage has yet to learn. A job takes only so many, and the rest wait here for the next."""

import sqlite3
from collections.abc import Collection
from dataclasses import dataclass

SCHEMA = (
    # `taken` is the start of the last job that took the record, which is also the `data_until` of its version.
    "CREATE TABLE backlog (row INTEGER, lineage TEXT, taken REAL, PRIMARY KEY (row, lineage)) WITHOUT ROWID",
    "CREATE TRIGGER leave_backlog AFTER DELETE ON records BEGIN DELETE FROM backlog WHERE row = old.rowid; END",
)
# One record for each prompt, and the tenants in turn. Each offers first what no job has tried, newest first.
# The index holds every column that this reads, so no payload's page is touched.
_RANK = """
    WITH waiting AS (
        SELECT row, tenant, prompt, arrived, max(taken) OVER (PARTITION BY prompt) AS taken
        FROM records INDEXED BY records_by_arrival CROSS JOIN backlog ON row = records.rowid AND lineage = ?
        WHERE held_out = 0 {scope}),
    latest AS (
        SELECT row, group_concat(row) AS repeats, tenant, taken, max(arrived) AS arrived FROM waiting GROUP BY prompt)
    SELECT row, repeats, taken IS NULL FROM latest
    ORDER BY row_number() OVER (PARTITION BY tenant ORDER BY taken IS NOT NULL, arrived DESC, row DESC), random()"""


@dataclass(frozen=True)
class Taken:
    payloads: list[bytes]
    num_left: int  # prompts that no job has tried yet


@dataclass(frozen=True)
class Backlog:
    """One lineage's, within a transaction. `scope` holds the SQL conditions on its records, and their values."""

    connection: sqlite3.Connection
    lineage: str
    scope: tuple[str, list[str]]

    def settle(self, learned_until: float, rejected: Collection[float]) -> None:
        """Drops what the head has learned. The last job returns what it took, unless the gate rejected its draft."""
        execute = self.connection.execute
        execute("DELETE FROM backlog WHERE lineage = ? AND taken <= ?", [self.lineage, learned_until])
        [last] = execute("SELECT max(taken) FROM backlog WHERE lineage = ?", [self.lineage]).fetchone()
        if last not in rejected:
            execute("UPDATE backlog SET taken = NULL WHERE lineage = ? AND taken = ?", [self.lineage, last])

    def extend(self, since: float, until: float) -> None:
        conditions, values = self.scope
        self.connection.execute(
            "INSERT OR IGNORE INTO backlog SELECT rowid, ?, NULL FROM records "
            f"WHERE held_out = 0 AND arrived > ? AND arrived <= ? {conditions}",
            [self.lineage, since, until, *values],
        )

    def take(self, limit: int, now: float) -> Taken:
        execute, (conditions, values) = self.connection.execute, self.scope
        ranked = execute(_RANK.format(scope=conditions), [self.lineage, *values]).fetchall()
        marks = [(now, int(row), self.lineage) for _, repeats, _ in ranked[:limit] for row in repeats.split(",")]
        self.connection.executemany("UPDATE backlog SET taken = ? WHERE row = ? AND lineage = ?", marks)
        read = "SELECT payload FROM records WHERE rowid = ?"
        payloads = [execute(read, [row]).fetchone()[0] for row, _, _ in ranked[:limit]]
        return Taken(payloads, sum(is_untried for _, _, is_untried in ranked[limit:]))
