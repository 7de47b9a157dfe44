"""The replay buffer's tables. A new file starts in format 1, and is upgraded as an older release's file is."""

from pathlib import Path

from outrider_learning.database import Database
from outrider_learning.storage import backlog

BUFFER_FILE = "buffer.sqlite"
_FORMAT_1 = (
    """CREATE TABLE records (
        id TEXT UNIQUE, tenant TEXT, created REAL, arrived REAL, prompt BLOB, held_out INTEGER, draft_version TEXT,
        domain TEXT, has_features INTEGER, payload BLOB)""",
    # These indexes cover every query that samples records, so none of them reads a payload.
    "CREATE INDEX records_by_arrival ON records (held_out, arrived, tenant, prompt, domain, has_features)",
    "CREATE INDEX records_by_version ON records (draft_version, arrived, tenant, prompt, domain, has_features)",
    "CREATE INDEX records_by_tenant ON records (tenant, length(payload))",
    "CREATE INDEX records_by_domain ON records (domain)",
    "CREATE INDEX records_by_age ON records (created)",
    "CREATE TABLE evicted (id TEXT UNIQUE)",
    "CREATE TABLE purges (tenant TEXT PRIMARY KEY, until REAL)",
    "CREATE TABLE identity AS SELECT lower(hex(randomblob(6))) AS name",
)
_KINDS = ("tenant", "domain", "held_out")  # the columns by which records are counted
_COUNT = "INSERT INTO totals VALUES ('{0}', new.{0}, 1) ON CONFLICT DO UPDATE SET records = records + 1;"
_UNCOUNT = """
    UPDATE totals SET records = records - 1 WHERE kind = '{0}' AND name = old.{0};
    DELETE FROM totals WHERE kind = '{0}' AND name = old.{0} AND records = 0;"""
_REVISE = "UPDATE revision SET number = number + 1"
# The size limit applies to estimated bytes, called weights, since a page is freed only when most of its records are
# gone. A weight covers the payload, the gap that eviction leaves beside it, and the record's index entries.
_WEIGHT = """(
    length({0}.payload) + min(3 * length({0}.payload) / 2, 2048) + 700 + 12 * length({0}.tenant || {0}.domain))"""
# What eviction needs without a scan: the total weight (`load`), each tenant's weight (`holders`), and a tenant's nth
# record (`slots`).
_WEIGHTS = (
    # Format 1 was limited by its pages. Its records' weights are scaled to at most their pages' size, so that the
    # upgrade evicts nothing. A tenth of the limit may go to the ids of evicted records.
    """CREATE TABLE load AS SELECT (page_count - freelist_count - 1) * page_size * 9 / 10 AS weight
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size""",
    "CREATE TABLE slots (row INTEGER PRIMARY KEY, tenant TEXT, slot INTEGER, weight INTEGER)",
    f"""INSERT INTO slots SELECT row, tenant, row_number() OVER (PARTITION BY tenant) - 1,
            CAST(weight * min(1, (SELECT 1.0 * weight FROM load) / sum(weight) OVER ()) AS INTEGER)
        FROM (SELECT rowid AS row, tenant, {_WEIGHT.format("records")} AS weight FROM records) ORDER BY row""",
    "CREATE INDEX slots_by_tenant ON slots (tenant, slot)",
    "UPDATE load SET weight = (SELECT coalesce(sum(weight), 0) FROM slots)",
    "CREATE TABLE holders (tenant TEXT PRIMARY KEY, slots INTEGER, weight INTEGER) WITHOUT ROWID",
    "INSERT INTO holders SELECT tenant, count(*), sum(weight) FROM slots GROUP BY tenant",
    "CREATE INDEX holders_by_weight ON holders (weight)",
    f"""CREATE TRIGGER weigh_added AFTER INSERT ON records BEGIN
        INSERT INTO holders VALUES (new.tenant, 1, {_WEIGHT.format("new")})
        ON CONFLICT DO UPDATE SET slots = slots + 1, weight = weight + excluded.weight;
        INSERT INTO slots SELECT new.rowid, tenant, slots - 1, {_WEIGHT.format("new")}
        FROM holders WHERE tenant = new.tenant;
        UPDATE load SET weight = weight + {_WEIGHT.format("new")}; END""",
    "CREATE TRIGGER leave_slot AFTER DELETE ON records BEGIN DELETE FROM slots WHERE row = old.rowid; END",
    # The tenant's last record moves into the gap, so its slots stay numbered from 0 and a random number finds one.
    """CREATE TRIGGER weigh_removed AFTER DELETE ON slots BEGIN
        UPDATE holders SET slots = slots - 1, weight = weight - old.weight WHERE tenant = old.tenant;
        UPDATE slots SET slot = old.slot
        WHERE tenant = old.tenant AND slot = (SELECT slots FROM holders WHERE tenant = old.tenant);
        DELETE FROM holders WHERE tenant = old.tenant AND slots = 0;
        UPDATE load SET weight = weight - old.weight; END""",
)
# Weights, totals, a revision that counts changes, and the backlog. Triggers maintain them for every writer.
_TO_FORMAT_2 = (
    *_WEIGHTS,  # first, while the pages are still those of format 1
    "DROP INDEX records_by_domain",
    "CREATE INDEX records_in_domain ON records (domain, held_out, arrived, tenant, prompt, has_features)",
    "CREATE INDEX records_with_features ON records (created) WHERE has_features",
    "CREATE TABLE totals (kind TEXT, name, records INTEGER, PRIMARY KEY (kind, name)) WITHOUT ROWID",
    *(f"INSERT INTO totals SELECT '{kind}', {kind}, count(*) FROM records GROUP BY {kind}" for kind in _KINDS),
    "CREATE TABLE revision AS SELECT 0 AS number",
    f"""CREATE TRIGGER count_added AFTER INSERT ON records BEGIN
        {"".join(_COUNT.format(kind) for kind in _KINDS)}
        {_REVISE}; END""",
    f"""CREATE TRIGGER count_removed AFTER DELETE ON records BEGIN
        {"".join(_UNCOUNT.format(kind) for kind in _KINDS)}
        {_REVISE}; END""",
    f"CREATE TRIGGER count_changed AFTER UPDATE ON records BEGIN {_REVISE}; END",
    *backlog.SCHEMA,
)


def buffer_database(folder: Path) -> Database:
    return Database(folder / BUFFER_FILE, 2, _FORMAT_1, {2: _TO_FORMAT_2})
