import sqlite3
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from outrider_learning.buffer import ReplayBuffer, is_held_out
from outrider_learning.errors import LearningError, Unavailable
from outrider_learning.log.record import decode
from outrider_learning.registry.drafts import Drafts
from outrider_learning.trainer.planning import plan_training
from tests.learning.rig import files_holding, fill, random_record, version_of


def plan(storage, drafts=None):
    task = plan_training("job", "v9", drafts or Drafts(), ReplayBuffer(storage), time.time())
    return [decode(payload) for payload in task.records], [decode(payload) for payload in task.held_out]


def test_a_repeated_prompt_counts_once_and_is_never_on_both_sides(storage):
    fill(storage, [random_record(seed) for seed in range(120) for _ in range(3)])
    training, held_out = ([record.prompt_digest for record in side] for side in plan(storage))
    assert len(training) + len(held_out) == len({*training, *held_out}) == 120
    assert 8 < len(held_out) < 24


def test_a_few_prompts_are_enough_even_if_chance_holds_none_out_and_trained_ones_never_judge(storage):
    seeds = [seed for seed in range(60) if not is_held_out(random_record(seed))]
    fill(storage, [random_record(seed) for seed in seeds[:11]])
    with pytest.raises(LearningError, match="needs 12 different prompts"):
        plan(storage)
    fill(storage, [random_record(seeds[11])])
    assert [len({record.id for record in side}) for side in plan(storage)] == [8, 4]
    drafts = Drafts(heads={"model": "v1"}, versions=[version_of("v1")])
    fill(storage, [random_record(seed) for seed in (*seeds[12:17], *seeds[:12])])
    training, held_out = ({record.prompt_digest for record in side} for side in plan(storage, drafts))
    assert held_out == {random_record(seed).prompt_digest for seed in seeds[12:17]}
    assert not training & held_out


def test_a_job_takes_what_is_new_and_as_much_again_of_the_old(storage):
    old = fill(storage, [random_record(seed) for seed in range(300)])
    drafts = Drafts(heads={"model": "v1"}, versions=[version_of("v1")])
    new = fill(storage, [random_record(seed) for seed in range(300, 400)])
    training, held_out = ({record.id for record in side} for side in plan(storage, drafts))
    assert {record.id for record in new} <= training | held_out
    assert len(training & {record.id for record in old}) == len(training) / 2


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
