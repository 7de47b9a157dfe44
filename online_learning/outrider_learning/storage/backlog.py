"""The records that a lineage has yet to be trained on. A job takes a limited number, and the rest wait for the next."""

import sqlite3
from collections.abc import Collection
from dataclasses import dataclass

SCHEMA = (
    # `taken` is the start time of the job that is training or has trained on the record, which is also the `data_until`
    # of that job's version. `tried` is the start time of the last rejected job that took it. A record keeps its row
    # after training, so that a rollback can release it.
    """CREATE TABLE backlog (
        row INTEGER, lineage TEXT, taken REAL, tried REAL, PRIMARY KEY (row, lineage)) WITHOUT ROWID""",
    "CREATE TRIGGER leave_backlog AFTER DELETE ON records BEGIN DELETE FROM backlog WHERE row = old.rowid; END",
)
IS_WAITING = "EXISTS (SELECT 1 FROM backlog WHERE row = records.rowid AND lineage = ? AND (taken IS NULL OR taken > ?))"
# One record for each prompt, round-robin over tenants. Within a tenant, untried records come first, newest first, and
# then those tried longest ago. The index covers this query, so no payload is read.
_RANK = """
    WITH waiting AS (
        SELECT row, tenant, prompt, arrived, max(tried) OVER (PARTITION BY prompt) AS tried
        FROM records INDEXED BY records_by_arrival CROSS JOIN backlog ON row = records.rowid AND lineage = ?
        WHERE held_out = 0 AND taken IS NULL {scope}),
    latest AS (
        SELECT row, group_concat(row) AS repeats, tenant, tried, max(arrived) AS arrived FROM waiting GROUP BY prompt)
    SELECT row, repeats, tried IS NULL FROM latest
    ORDER BY row_number() OVER (PARTITION BY tenant ORDER BY tried NULLS FIRST, arrived DESC, row DESC), random()"""


@dataclass(frozen=True)
class BacklogBatch:
    payloads: list[bytes]
    num_left: int  # remaining prompts that no job has tried yet
    num_deferred: int  # remaining prompts of rejected jobs, which come after the untried ones


@dataclass(frozen=True)
class Backlog:
    """One lineage's backlog, within a transaction. A `scope` holds SQL conditions on records, and their values."""

    connection: sqlite3.Connection
    lineage: str

    def release_unlearned(self, learned_until: float, rejected: Collection[float]) -> None:
        """Puts back the records of all jobs after the head's, however they ended. It runs before each `take`."""
        execute = self.connection.execute
        unlearned = "lineage = ? AND taken > ?"
        values = [self.lineage, learned_until]
        marks = ", ".join("?" * len(rejected))
        execute(f"UPDATE backlog SET tried = taken WHERE {unlearned} AND taken IN ({marks})", [*values, *rejected])
        execute(f"UPDATE backlog SET taken = NULL WHERE {unlearned}", values)

    def extend(self, scope: tuple[str, list[str]], since: float, until: float) -> None:
        conditions, values = scope
        self.connection.execute(
            "INSERT OR IGNORE INTO backlog SELECT rowid, ?, NULL, NULL FROM records "
            f"WHERE held_out = 0 AND arrived > ? AND arrived <= ? {conditions}",
            [self.lineage, since, until, *values],
        )

    def take(self, scope: tuple[str, list[str]], limit: int, now: float) -> BacklogBatch:
        execute, (conditions, values) = self.connection.execute, scope
        ranked = execute(_RANK.format(scope=conditions), [self.lineage, *values]).fetchall()
        marks = [(now, int(row), self.lineage) for _, repeats, _ in ranked[:limit] for row in repeats.split(",")]
        self.connection.executemany("UPDATE backlog SET taken = ? WHERE row = ? AND lineage = ?", marks)
        read = "SELECT payload FROM records WHERE rowid = ?"
        payloads = [execute(read, [row]).fetchone()[0] for row, _, _ in ranked[:limit]]
        are_untried = [is_untried for _, _, is_untried in ranked[limit:]]
        return BacklogBatch(payloads, are_untried.count(True), are_untried.count(False))
