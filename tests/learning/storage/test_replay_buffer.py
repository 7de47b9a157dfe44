import random
import sqlite3
import time
import uuid
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import cycle, pairwise
from types import SimpleNamespace

import pytest

from outrider_learning.database import used_bytes
from outrider_learning.errors import LearningError, Unavailable
from outrider_learning.log.record import decode
from outrider_learning.registry.drafts import Drafts
from outrider_learning.storage import replay_buffer
from outrider_learning.storage.replay_buffer import ReplayBuffer, is_held_out
from outrider_learning.storage.replay_schema import buffer_database
from outrider_learning.supervisor.record_selection import plan_training
from tests.learning.rig import files_holding, fill, random_record, version_of


def plan_job(storage, drafts=None):
    task = plan_training("job", "v9", drafts or Drafts(), ReplayBuffer(storage), time.time())
    return [decode(payload) for payload in task.records], [decode(payload) for payload in task.held_out]


def test_a_repeated_prompt_counts_once_and_is_never_on_both_sides(storage):
    fill(storage, [random_record(seed) for seed in range(120) for _ in range(3)])
    training, held_out = ([record.prompt_digest for record in side] for side in plan_job(storage))
    assert len(training) + len(held_out) == len({*training, *held_out}) == 120
    assert len(held_out) == 24  # chance alone holds out about 15


def test_a_few_prompts_are_enough_even_if_chance_holds_none_out_and_trained_ones_are_never_held_out(storage):
    seeds = [seed for seed in range(60) if not is_held_out(random_record(seed))]
    fill(storage, [random_record(seed) for seed in seeds[:11]])
    with pytest.raises(LearningError, match="needs 12 different prompts"):
        plan_job(storage)
    fill(storage, [random_record(seeds[11])])
    assert [len({record.id for record in side}) for side in plan_job(storage)] == [8, 4]
    drafts = Drafts(heads={"model": "v1"}, versions=[version_of("v1")])
    fill(storage, [random_record(seed) for seed in (*seeds[12:17], *seeds[:12])])
    training, held_out = ({record.prompt_digest for record in side} for side in plan_job(storage, drafts))
    assert held_out == {random_record(seed).prompt_digest for seed in seeds[12:17]}
    assert not training & held_out


def test_a_job_takes_what_is_new_and_replays_as_many_old_records(storage):
    old = fill(storage, [random_record(seed) for seed in range(300)])
    drafts = Drafts(heads={"model": "v1"}, versions=[version_of("v1")])
    new = fill(storage, [random_record(seed) for seed in range(300, 400)])
    training, held_out = ({record.id for record in side} for side in plan_job(storage, drafts))
    assert {record.id for record in new} <= training | held_out
    assert len(training & {record.id for record in old}) == len(training) / 2


def test_the_newest_records_come_in_order_with_their_repeats(storage):
    records = [random_record(number % 3, reply=10, tenant="ab"[number % 2]) for number in range(100)]
    fill(storage, records[:70])
    fill(storage, records[70:])
    buffer, ids = ReplayBuffer(storage), [record.id for record in records]
    assert [decode(payload).id for payload in buffer.newest_first()] == ids[::-1]
    assert [decode(payload).id for payload in buffer.for_tenants(["b"]).newest_first()] == ids[1::2][::-1]
    assert list(buffer.for_tenants([]).newest_first()) == []


def test_no_tenant_can_fill_the_buffer_or_a_job(storage):
    storage = replace(storage, retention_bytes=1 << 20)
    fill(storage, [random_record(seed, tenant="quiet") for seed in range(80)])
    flood = [random_record(seed, tenant="loud") for seed in range(100, 3100)]
    for start in range(0, len(flood), 200):
        fill(storage, flood[start : start + 200])
    buffer = ReplayBuffer(storage)
    contents = buffer.contents()
    assert contents.tenants["quiet"] == 80 < contents.tenants["loud"] < 1000
    assert contents.size_bytes <= 1 << 20
    taken = buffer.take(0, (), time.time(), 100).payloads
    assert Counter(decode(payload).tenant for payload in taken) == {"quiet": 50, "loud": 50}
    assert fill(storage, flood[-200:]) == [], "a record counts once, even after it was evicted"


def add_sized(storage, sizes, tenants=("default",), **fields):
    """Records with payloads of these sizes, from the tenants in turn. Returns their ids."""
    model = random_record(**fields)
    entries = [
        (replace(model, id=uuid.uuid4().hex, tenant=tenant, prompt_digest=uuid.uuid4().bytes), bytes(size))
        for size, tenant in zip(sizes, cycle(tenants))
    ]
    return [record.id for record in ReplayBuffer(storage).add(entries)]


def select(storage, query):
    with closing(sqlite3.connect(storage.folder / "buffer.sqlite")) as connection:
        return connection.execute(query).fetchall()


def count(storage):
    return select(storage, "SELECT count(*) FROM records")[0][0]


@pytest.mark.parametrize("size", [400, 1400, 2050, 8600])
def test_a_full_buffer_evicts_as_much_as_is_added_and_its_pages_stay_within_the_limit(storage, size):
    storage, tenants = replace(storage, retention_bytes=1 << 20), [f"t{index:02}" for index in range(50)]
    counts = []
    while len(counts) < 4 or 64 * len(counts) < 3 * counts[-1]:
        add_sized(storage, [size] * 64, tenants)
        counts.append(count(storage))
        assert ReplayBuffer(storage).contents().size_bytes <= 1 << 20
    assert counts == [min(64 * number, counts[-1]) for number in range(1, len(counts) + 1)]
    assert ReplayBuffer(storage).contents().size_bytes > 0.6 * (1 << 20)


def test_adding_to_a_full_buffer_costs_the_same_whatever_its_size_and_its_tenants(storage, monkeypatch):
    steps, costs, connect = Counter(), [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.update(["hundreds"]), 100)
        return connection

    for limit, num_tenants in ((1 << 19, 4), (6 << 20, 4), (6 << 20, 1000)):
        storage = replace(storage, draft_fingerprint=f"d{len(costs)}", retention_bytes=limit)
        tenants = [f"t{index:04}" for index in range(num_tenants)]
        add_sized(storage, [400] * (limit // 1700), tenants)
        before = count(storage)
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            add_sized(storage, [400] * 256, tenants)
        costs.append(steps.pop("hundreds"))
        assert count(storage) == before
    assert max(costs) < 1.2 * min(costs)


def test_the_tenant_with_the_most_bytes_loses_records_of_every_age_alike(storage):
    random.seed(0)
    add_sized(storage, [400] * 1200, ["many"])
    large = add_sized(storage, [5000] * 1200, ["large"])
    ReplayBuffer(replace(storage, retention_bytes=8 << 20)).expire()
    assert ReplayBuffer(storage).contents().tenants["many"] == 1200
    kept = {name for (name,) in select(storage, "SELECT id FROM records")}
    quarters = [len(kept.intersection(large[start : start + 300])) for start in range(0, 1200, 300)]
    assert 120 < min(quarters) <= max(quarters) < 200


def test_the_weights_follow_every_way_in_which_records_come_and_go(storage):
    rng, storage = random.Random(0), replace(storage, retention_bytes=1 << 19)
    for _ in range(40):
        sizes, created = [rng.randrange(200, 9000) for _ in range(30)], time.time() - rng.choice([0, 1000])
        add_sized(storage, sizes, rng.sample("abcde", 2), created=created)
        if rng.random() < 0.2:
            ReplayBuffer(storage).erase(rng.choice("abcde"), time.time() - rng.choice([0, 500]))
        if rng.random() < 0.2:
            ReplayBuffer(replace(storage, retention_seconds=500, retention_bytes=1 << 18)).expire()
        assert_weights_agree(storage)


def assert_weights_agree(storage):
    numbered = "SELECT tenant, row_number() OVER (PARTITION BY tenant) - 1 FROM records"
    for kept, derived in (
        ("SELECT row, tenant FROM slots", "SELECT rowid, tenant FROM records"),
        ("SELECT tenant, slot FROM slots", numbered),
        ("SELECT * FROM holders", "SELECT tenant, count(*), sum(weight) FROM slots GROUP BY tenant"),
        ("SELECT weight FROM load", "SELECT total(weight) FROM slots"),
    ):
        assert sorted(select(storage, kept)) == sorted(select(storage, derived))


@pytest.mark.parametrize("lowered", [{"retention_bytes": 1 << 20}, {"retention_seconds": 10}], ids=["size", "age"])
def test_a_limit_that_is_lowered_is_reached_in_batches_between_which_others_can_write(storage, monkeypatch, lowered):
    add_sized(storage, [100_000] * 400, created=time.time() - 100)
    storage, counts = replace(storage, **lowered), [400]
    add_sized(storage, [100_000] * 3)
    assert count(storage) >= 400

    def write_meanwhile(_seconds):
        assert add_sized(storage, [400], ["other"])
        counts.append(count(storage))

    monkeypatch.setattr(replay_buffer, "time", SimpleNamespace(time=time.time, sleep=write_meanwhile))
    ReplayBuffer(storage).expire()
    counts.append(count(storage))
    assert max(before - after for before, after in pairwise(counts)) < 100
    assert counts[-1] < 20 and ReplayBuffer(storage).contents().size_bytes <= 1 << 20


def test_the_upgrade_of_a_full_buffer_evicts_nothing(storage):
    released = replace(buffer_database(storage.folder), format_version=1)
    with released.writing() as connection:
        row = "INSERT INTO records VALUES (?, ?, ?3, ?3, randomblob(16), 0, 'base', '', 1, zeroblob(400))"
        connection.executemany(row, [(uuid.uuid4().hex, f"t{index % 7}", time.time()) for index in range(2000)])
        storage = replace(storage, retention_bytes=used_bytes(connection))
    ReplayBuffer(storage).expire()
    assert count(storage) == 2000
    assert_weights_agree(storage)
    add_sized(storage, [400] * 100)
    assert 1700 < count(storage) <= 2000


def test_age_removes_records_and_their_bytes_on_both_sides(storage):
    old = [random_record(seed, created=time.time() - 50) for seed in range(60)]
    fill(storage, [*old, random_record(99)])
    assert ReplayBuffer(storage).contents().held_out > 0
    assert files_holding(storage.state_dir, old[0].trace.tokens.astype("<u2").tobytes())
    storage = replace(storage, retention_seconds=40)
    ReplayBuffer(storage).expire()
    assert fill(storage, old) == []
    assert ReplayBuffer(storage).contents().records == 1
    assert not any(files_holding(storage.state_dir, record.trace.tokens.astype("<u2").tobytes()) for record in old)


def test_a_damaged_or_later_file_is_named_and_left_alone(storage):
    fill(storage, [random_record()])
    path = storage.folder / "buffer.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 3")
    with pytest.raises(Unavailable, match=r"buffer\.sqlite has format 3"):
        ReplayBuffer(storage).contents()
    path.write_bytes(b"garbage" * 1000)
    with pytest.raises(Unavailable, match=r"buffer\.sqlite: file is not a database; move it away"):
        fill(storage, [random_record()])
    assert path.read_bytes() == b"garbage" * 1000
