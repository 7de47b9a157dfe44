"""The replay buffer's tables. A new file starts in format 1, and is upgraded as an older release's file is."""

from pathlib import Path

from outrider_learning import backlog
from outrider_learning.database import Database

_FORMAT_1 = (
    """CREATE TABLE records (
        id TEXT UNIQUE, tenant TEXT, created REAL, arrived REAL, prompt BLOB, held_out INTEGER, draft_version TEXT,
        domain TEXT, has_features INTEGER, payload BLOB)""",
    # Every choice of records is made from an index, without reading a payload.
    "CREATE INDEX records_by_arrival ON records (held_out, arrived, tenant, prompt, domain, has_features)",
    "CREATE INDEX records_by_version ON records (draft_version, arrived, tenant, prompt, domain, has_features)",
    "CREATE INDEX records_by_tenant ON records (tenant, length(payload))",
    "CREATE INDEX records_by_domain ON records (domain)",
    "CREATE INDEX records_by_age ON records (created)",
    "CREATE TABLE evicted (id TEXT UNIQUE)",
    "CREATE TABLE purges (tenant TEXT PRIMARY KEY, until REAL)",
    "CREATE TABLE identity AS SELECT lower(hex(randomblob(6))) AS name",
)
# The counts that a record adds to, for `{0}` either the new or the old row of a trigger.
_TOTALS = "VALUES ('tenant', {0}.tenant), ('domain', {0}.domain), ('held_out', {0}.held_out)"
_REVISE = "UPDATE revision SET number = number + 1"
# Totals, a revision that counts changes, and the backlog. Triggers keep them true, whichever process writes.
_TO_FORMAT_2 = (
    "DROP INDEX records_by_domain",
    "CREATE INDEX records_in_domain ON records (domain, held_out, arrived, tenant, prompt, has_features)",
    "CREATE INDEX records_with_features ON records (created) WHERE has_features",
    "CREATE TABLE totals (kind TEXT, name, records INTEGER, PRIMARY KEY (kind, name)) WITHOUT ROWID",
    *(
        f"INSERT INTO totals SELECT '{kind}', {kind}, count(*) FROM records GROUP BY {kind}"
        for kind in ("tenant", "domain", "held_out")
    ),
    "CREATE TABLE revision AS SELECT 0 AS number",
    f"""CREATE TRIGGER count_added AFTER INSERT ON records BEGIN
        INSERT INTO totals SELECT *, 1 FROM ({_TOTALS.format("new")}) WHERE true
        ON CONFLICT DO UPDATE SET records = records + 1;
        {_REVISE}; END""",
    f"""CREATE TRIGGER count_removed AFTER DELETE ON records BEGIN
        UPDATE totals SET records = records - 1 WHERE (kind, name) IN (SELECT * FROM ({_TOTALS.format("old")}));
        DELETE FROM totals WHERE (kind, name) IN (SELECT * FROM ({_TOTALS.format("old")})) AND records = 0;
        {_REVISE}; END""",
    f"CREATE TRIGGER count_changed AFTER UPDATE ON records BEGIN {_REVISE}; END",
    *backlog.SCHEMA,
)


def buffer_database(folder: Path) -> Database:
    return Database(folder / "buffer.sqlite", 2, _FORMAT_1, {2: _TO_FORMAT_2})
