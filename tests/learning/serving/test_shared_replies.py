"""From a real replay buffer into a real engine's memory of replies."""

import time
from dataclasses import replace

import pytest

from outrider.core.scope import name_scope, salt_digest_of
from outrider.outputs import join_outputs
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.deployment.record import DeploymentRecord
from outrider_learning.errors import Unavailable
from outrider_learning.log.record import encode, shorten
from outrider_learning.serving.shared_replies import SharedReplies
from outrider_learning.storage import replay_feed
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.storage.replay_feed import Cursor, read_replies
from outrider_learning.storage.replay_schema import BUFFER_FILE
from tests import tiny
from tests.engine.rig import PROMPT, create_engine, params, run_to_end
from tests.learning.rig import EVERYONE, fill, random_record, record_of

# The reply hardly repeats itself, so lookup guesses it only from memory.
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 100), "temperature": 2, "seed": 1, "max_tokens": 46}
LOOKUP = {"drafter": "lookup", "length": 8}


@pytest.fixture(scope="module")
def own_engine(target):
    return create_engine(target, kv_cache_gb=0.01)


@pytest.fixture
def engine(own_engine):
    own_engine.forget_replies()
    return own_engine


@pytest.fixture
def small_memory(monkeypatch):
    """It has room for ten short replies."""
    for module in ("storage.replay_feed", "serving.shared_replies"):
        monkeypatch.setattr(f"outrider_learning.{module}.MEMORY_TOKENS", 640)


class Follower:
    def __init__(self, storage, engine):
        self.deployment, self.engine = Deployment(storage), engine
        self.deployment.read()
        self.shared = SharedReplies(self.deployment)

    def ask(self, storage, consent=lambda: EVERYONE):
        trainer = Deployment(storage)
        return read_replies(trainer.storage, trainer.record.is_purged, consent, "target", self.shared.cursor)

    def take(self, *answers):
        batch = self.shared.choose(answers)
        pieces = list(self.shared.split_new(batch.replies)) if batch else []
        for piece in pieces:
            self.shared.add(self.engine, piece)
        self.shared.cursor = batch.cursor if batch else self.shared.cursor
        return [reply.id for piece in pieces for reply in piece]

    def follow(self, *storages, **options):
        """Asks twice, since a buffer's first answer is only its name."""
        return [name for _ in range(2) for name in self.take(*(self.ask(each, **options) for each in storages))]


@pytest.fixture
def follower(storage, engine):
    return Follower(storage, engine)


def serve(engine, tenant="ann", **options):
    request_id = engine.add_request(PROMPT, params(speculation=LOOKUP, **LETTERS, **options), tenant=tenant, trace=True)
    return join_outputs(run_to_end(engine)[request_id])


def scoped_record(seed=0, tenant="ann", vocab_size=tiny.VOCAB_SIZE, **fields):
    record = random_record(seed, tenant=tenant, vocab_size=vocab_size, **fields)
    return replace(record, trace=replace(record.trace, salt_digest=salt_digest_of(name_scope(tenant, None))))


def ids(records):
    return [record.id for record in records]


def remembered(engine):
    return engine.stats()["drafters"]["lookup"]["remembered_tokens"]


@pytest.mark.parametrize(("salt", "other_salt"), [(None, "pepper"), ("pepper", None)])
def test_a_restart_keeps_the_tokens_per_step_for_that_tenant_and_salt_only(storage, engine, follower, salt, other_salt):
    first = serve(engine, cache_salt=salt)
    warm = serve(engine, cache_salt=salt, store=False).speculation.steps
    fill(storage, [record_of(first.trace, tenant="ann")])
    engine.forget_replies()
    follower.follow(storage)
    assert serve(engine, cache_salt=salt, store=False).speculation.steps == warm < first.speculation.steps / 4
    for tenant, cache_salt in (("bob", salt), ("ann", other_salt)):
        assert serve(engine, tenant, cache_salt=cache_salt, store=False).speculation.steps == first.speculation.steps
    assert follower.shared.status() == {"loaded": 1, "loaded_tokens": 46, "refused": 0, "error": None}


def test_the_log_does_not_show_that_two_tenants_use_one_salt():
    assert salt_digest_of(name_scope("ann", "pepper")) != salt_digest_of(name_scope("bob", "pepper"))


def test_only_others_records_with_a_known_scope_and_consent_are_loaded_and_only_once(storage, engine, follower):
    own, wanted, later = (scoped_record(seed) for seed in range(3))
    follower.shared.note_own(own)
    fill(storage, [own, random_record(tenant="ann", vocab_size=256), scoped_record(tenant="opted-out"), wanted])
    ReplayBuffer(storage).add([(scoped_record(), b"damaged")])
    assert follower.follow(storage) == [wanted.id]
    assert follower.ask(storage).replies == ()
    fill(storage, [later])
    assert ids(follower.ask(storage).replies) == follower.follow(storage) == [later.id]
    assert remembered(engine) == 20


def test_a_record_that_takes_the_row_of_an_erased_one_is_not_missed(storage, follower):
    fill(storage, [scoped_record(), scoped_record(tenant="bob")])
    follower.follow(storage)
    ReplayBuffer(storage).erase("bob", time.time())
    assert ids(fill(storage, [scoped_record(1)])) == follower.follow(storage)


def test_a_start_loads_the_newest_replies_oldest_first_and_in_small_pieces(storage, follower, monkeypatch):
    monkeypatch.setattr(replay_feed, "MEMORY_TOKENS", 4000)
    records = fill(storage, [scoped_record(seed, reply=100) for seed in range(60)])
    follower.take(follower.ask(storage))
    pieces = list(follower.shared.split_new(follower.ask(storage).replies))
    assert [ids(piece) for piece in pieces] == [ids(records[start : start + 10]) for start in range(20, 60, 10)]
    monkeypatch.setattr(replay_feed, "_MAX_READ_S", -1)
    assert follower.follow(storage) == [records[-1].id]


@pytest.mark.usefixtures("small_memory")
def test_it_follows_one_trainer_and_a_refilled_buffer_neither_repeats_nor_displaces(storage, follower, tmp_path):
    other = replace(storage, state_dir=tmp_path / "other")
    records = fill(storage, [scoped_record(seed) for seed in range(30)])
    assert follower.follow(storage, other) == ids(records[-10:])
    fill(other, records[:15])
    assert follower.ask(other).replies == ()
    assert follower.follow(other, storage) == []
    assert follower.shared.cursor.buffer == ReplayBuffer(storage).name()
    assert follower.follow(other) == []
    fill(other, [*records[15:], new := scoped_record(30)])
    assert follower.follow(other) == [new.id]


@pytest.mark.usefixtures("small_memory")
def test_own_replies_that_a_refill_has_displaced_come_back(storage, follower):
    records = [scoped_record(seed) for seed in range(22)]
    for record in records[20:]:
        follower.shared.note_own(record)
    for part in (records[:10], records[10:20], records[20:]):
        assert ids(fill(storage, part)) == follower.follow(storage)


@pytest.mark.parametrize(("max_tokens", "lead_in"), [(1000, 8), (100, 8), (12, 3)])
def test_a_shortened_record_gives_only_a_true_lead_in(storage, follower, max_tokens, lead_in):
    record = scoped_record(prompt=200, reply=50)
    cut = replace(record, trace=shorten(record.trace, max_tokens))
    ReplayBuffer(storage).add([(cut, encode(cut, 1 << 20))])
    follower.take(follower.ask(storage))
    [reply] = follower.ask(storage).replies
    assert reply.num_prompt_tokens == lead_in
    assert reply.tokens == record.trace.tokens[200 - lead_in : 200 + len(cut.trace.verdicts)].tolist()


def test_a_purge_bars_a_batch_in_flight_and_a_buffer_that_is_not_erased_yet(storage, engine, follower):
    kept = fill(storage, [scoped_record(tenant="bob"), scoped_record()])[:1]
    follower.take(follower.ask(storage))
    in_flight, start = follower.ask(storage), follower.shared.cursor
    follower.deployment.add(DeploymentRecord(purges={"ann": time.time()}))
    engine.forget("ann")
    follower.take(in_flight)
    assert (remembered(engine), follower.shared.status()["refused"]) == (10, 1)

    kept += fill(storage, [scoped_record(1)])
    is_purged = follower.deployment.record.is_purged
    sent = read_replies(follower.deployment.storage, is_purged, lambda: EVERYONE, "target", start)
    assert ids(sent.replies) == ids(kept)
    assert follower.follow(storage) == [kept[1].id]
    engine.forget("ann")
    assert remembered(engine) == 10


def test_nothing_is_loaded_until_the_purges_are_known(storage, engine, follower):
    fill(storage, [scoped_record()])
    follower.shared = SharedReplies(deployment := Deployment(storage))
    assert follower.follow(storage) == []
    assert "record" in follower.shared.status()["error"]
    deployment.read()
    assert len(follower.follow(storage)) == 1


def test_a_reply_that_has_expired_or_has_foreign_tokens_is_refused_and_others_expire_later(storage, engine):
    now = time.time()
    ages = [scoped_record(created=now - age) for age in (5000, 500, 50)]
    fill(storage, [*ages, scoped_record(vocab_size=2_000_000)])
    follower = Follower(replace(storage, retention_seconds=1000), engine)
    follower.follow(storage)
    assert (remembered(engine), follower.shared.status()["refused"], engine.stats()["error"]) == (20, 2, None)
    engine.expire_replies(now - 100)
    assert remembered(engine) == 10


def test_a_trainer_that_cannot_answer_is_reported_and_nothing_is_lost(storage, follower):
    def no_consent():
        raise Unavailable("no gateway says")

    def error():
        return follower.shared.status()["error"]

    records = fill(storage, [scoped_record()])
    assert (follower.follow(), error()) == ([], "no trainer answers")
    assert (follower.follow(storage, consent=no_consent), error()) == ([], "no gateway says")
    assert follower.follow(replace(storage, target_fingerprint="other")) == []
    assert "another target" in error()
    assert (follower.follow(storage), error()) == (ids(records), None)
    (storage.folder / BUFFER_FILE).write_bytes(b"damaged" * 1000)
    assert follower.follow(storage) == []
    assert BUFFER_FILE in error()
    assert follower.shared.cursor != Cursor()
