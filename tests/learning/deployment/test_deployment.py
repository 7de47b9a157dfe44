"""The deployment's record, and the places that a purge and the retention reach through it."""

import json
import os
import shutil
import time
import uuid
from contextlib import contextmanager
from dataclasses import replace

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider_learning.config import KafkaConfig, Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.deployment.record import DeploymentRecord, Limit, Model, Store
from outrider_learning.errors import BadCheckpoint, Conflict, NotFound, StoreAbsent, Unavailable
from outrider_learning.log.backends import open_sink
from outrider_learning.log.kafka import read_topic_retention
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.purge.purge import purge
from outrider_learning.purge.sweeper import Sweeper
from outrider_learning.registry.registry import Registry
from outrider_learning.serving.purge_aware_sink import PurgeAwareSink
from outrider_learning.storage.folders import temporary_folder
from outrider_learning.storage.hidden_states import FeatureSink, FeatureStore
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_learning.supervisor.housekeeping import prune_checkpoints
from tests.learning.rig import files_holding, fill, publish, random_record, start, version_of, with_features
from tests.s3_rig import BUCKET, PREFIX
from tests.services.rig import outrider, wait_until

DAY = 86400


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "state", "target", uuid.uuid4().hex)


@pytest.fixture
def weights(tmp_path):
    def write(content):
        (folder := tmp_path / "weights").mkdir(exist_ok=True)
        (folder / "model.safetensors").write_text(content)
        (folder / "config.json").write_text("{}")
        return folder

    return write


def keeping(storage, days):
    return replace(storage, retention_seconds=days * DAY, given_limits={"retention_seconds"}, given_at=time.time())


def store_text(storage, tenant, days_old=0, seed=0):
    """Stores a request in the log, the buffer and the store. Returns its tokens as record bytes and as shard bytes."""
    record = random_record(seed, tenant=tenant, created=time.time() - days_old * DAY)
    SqliteLog(storage).append([record])
    fill(storage, [record])
    FeatureSink(storage).append([with_features(record)])
    return [record.trace.tokens.astype(kind).tobytes() for kind in ("<u2", "<i4")]


def places_of(text, folder):
    return sorted(
        file.parent.name if file.suffix != ".sqlite" else file.stem
        for one in text
        for file in files_holding(folder, one)
    )


def promote(deployment, folder, tenants=("bob",)):
    return publish(deployment.registry(), folder, tenants=tenants, deployment=deployment.storage.deployment_id)


def offline(storage):
    return Deployment(Storage(storage.state_dir, "any", "any"), is_serving=False)


@contextmanager
def moved_away(folder):
    folder.rename(aside := folder.with_name("aside"))
    yield
    assert not folder.exists()
    aside.rename(folder)


def copy_checkpoints(source, target):
    shutil.copytree(source.state_dir / "checkpoints", target.state_dir / "checkpoints", dirs_exist_ok=True)


EVERYWHERE = ["buffer", "features", "log"]
_NAMES, _TIMES = st.sampled_from("abc"), st.sampled_from([1.0, 2.0, 3.0])
_RECORDS = st.builds(
    DeploymentRecord,
    ids=st.dictionaries(_NAMES, st.frozensets(_NAMES)),
    models=st.dictionaries(
        _NAMES,
        st.builds(Model, first_served=st.none() | _TIMES, had_drafts=st.booleans(), weights=st.sampled_from(["", "w"])),
    ),
    stores=st.dictionaries(_NAMES, st.builds(Store, changed=_TIMES, marker=st.none() | _NAMES)),
    limits=st.dictionaries(_NAMES, st.builds(Limit, given=_TIMES, value=_TIMES)),
    purges=st.dictionaries(_NAMES, _TIMES),
)


@given(_RECORDS, _RECORDS, _RECORDS)
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
def test_copies_of_the_record_merge_in_any_order(first, second, third):
    merged = first.merge(second).merge(third)
    assert merged == third.merge(second.merge(first)) == merged.merge(second)
    assert DeploymentRecord.parse(merged.model_dump_json().encode(), "here") == merged


@pytest.mark.parametrize("order", ["the store first", "the store later"])
def test_a_purge_reaches_every_store_that_the_state_has_used(storage, tmp_path, weights, order):
    flags = [replace(storage, checkpoint_url=str(tmp_path / "store")), storage][:: 1 if "first" in order else -1]
    first = start(flags[0])
    bob, ann = store_text(first.storage, "bob"), store_text(first.storage, "ann", seed=1)
    promote(first, weights("weights from ann"), ["ann"])
    promote(first, weights("weights from bob"), ["ann", "bob"])
    result = purge(offline(storage) if "first" in order else start(flags[1]), "bob")
    assert (result.records, result.drafts, result.remains) == (2, ["v2"], [])
    assert (
        places_of([*bob, b"weights from bob"], tmp_path / "state"),
        places_of([*bob, b"weights from bob"], tmp_path / "store"),
    ) == ([], [])
    assert places_of(ann, tmp_path) == EVERYWHERE

    second = start(flags[1])
    registry = second.registry()
    drafts = registry.apply_purges(registry.read(), second.record.purges).drafts
    with registry.store.fetch(drafts.find(drafts.active()), storage.downloads) as folder:
        assert (folder / "model.safetensors").read_text() == "weights from ann"


def test_a_purge_fails_while_a_store_is_away_and_is_finished_once_it_is_back(storage, monkeypatch):
    monkeypatch.setattr("outrider_learning.purge.sweeper._RETRY_S", 0.02)
    deployment = start(storage)
    text = store_text(deployment.storage, "bob")
    with moved_away(storage.state_dir / "checkpoints"):
        with pytest.raises(Unavailable, match=r"not finished.*checkpoints is not in its place"):
            purge(deployment, "bob")
        assert places_of(text, storage.state_dir) == ["features"]
        sweeper = Sweeper(Deployment(storage))
        assert "outrider forget checkpoints" in wait_until(lambda: sweeper.error)
    wait_until(lambda: not sweeper.error)
    sweeper.stop()
    assert places_of(text, storage.state_dir) == []


def test_a_store_that_is_gone_for_good_can_be_forgotten(storage, tmp_path):
    store_text(start(replace(storage, checkpoint_url=str(tmp_path / "lost"))).storage, "bob")
    start(storage)
    shutil.rmtree(tmp_path / "lost")
    state = ["--state-dir", storage.state_dir]
    assert f"outrider forget {tmp_path / 'lost'}" in outrider(None, "purge", "bob", *state, status=1)
    with pytest.raises(NotFound, match=r"no checkpoint store 'lots'; it has .*lost, checkpoints"):
        offline(storage).forget("lots")
    outrider(None, "forget", f"{tmp_path / 'lost'}/", *state)
    assert purge(offline(storage), "bob").remains == []
    assert not (tmp_path / "lost").exists()


def test_a_purge_of_an_unknown_tenant_fails_and_stores_nothing(storage):
    deployment = start(storage)
    store_text(deployment.storage, "default")
    with pytest.raises(NotFound, match="knows no tenant 'defualt'"):
        purge(deployment, "defualt")
    assert deployment.record.purges == {}
    assert purge(deployment, "silent", known={"silent"}).records == 0
    assert [purge(deployment, "default").records for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("damaged", ["log", "buffer", "registry"])
def test_a_purge_erases_what_it_can_and_names_the_rest(storage, damaged):
    deployment = start(storage)
    text = store_text(deployment.storage, "bob")
    with (storage.folder / f"{damaged}.sqlite").open("r+b") as file:
        file.write(b"garbage" * 10)
    with pytest.raises(Unavailable, match=rf"not finished.*{damaged}\.sqlite"):
        purge(deployment, "bob")
    assert places_of(text, storage.state_dir) == [name for name in EVERYWHERE if name == damaged]


def test_records_queued_before_a_purge_are_not_written_after_it(storage):
    deployment = start(storage)
    queued, other = (with_features(random_record(seed, tenant=name)) for seed, name in enumerate(["bob", "ann"]))
    purge(deployment, "bob", known={"bob"})
    later = with_features(random_record(2, tenant="bob"))
    PurgeAwareSink(deployment, open_sink).append([queued, other, later])
    PurgeAwareSink(deployment, FeatureSink, is_in_store=True).append([queued, other, later])
    assert SqliteLog(storage).lag() == 2
    assert FeatureStore(storage).select([queued, other, later]) == [other, later]


def test_a_start_clears_what_killed_processes_left_and_not_what_is_in_use(storage, weights, monkeypatch):
    deployment = start(storage)
    purge(deployment, "bob", known={"bob"})
    deployment.registry().update(lambda state: setattr(state.drafts, "last_number", 8))
    for_store = storage.state_dir / "checkpoints" / storage.namespace
    left = [for_store / "decisions" / "1.json.a.part", storage.scratch / "a" / "b", storage.downloads / "a" / "b"]
    for file in (*left, for_store / "v7" / "model.safetensors"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("left")
    shutil.copytree(weights("arriving"), for_store / "v9")
    with monkeypatch.context() as patch:  # a job that has yet to write its manifest
        store = deployment.registry().store
        write = store._write_json
        patch.setattr(store, "_write_json", lambda *args: args[1] == "manifest.json" or write(*args))
        patch.setattr(store, "_remove", lambda path: None)
        store.put(version_of("v8", tenants=["ann"]), weights("in use"))
    with temporary_folder(storage.scratch) as folder:
        shutil.copy(weights("in use") / "model.safetensors", folder)
        start(storage)
        assert (len(places_of([b"in use"], storage.state_dir)), places_of([b"left"], storage.state_dir)) == (2, [])
    prune_checkpoints(deployment.storage, lambda: deployment.registry().read().drafts)
    assert places_of([b"arriving"], storage.state_dir) == ["v9"]


def test_a_purge_finishes_though_a_checkpoint_is_deleted_while_it_lists_the_store(storage, monkeypatch):
    deployment, scandir = start(storage), os.scandir
    for_store = storage.state_dir / "checkpoints" / storage.namespace
    (deleted := for_store / "v3").mkdir(parents=True)
    (left := for_store / "v4" / "model.safetensors.a.part").parent.mkdir()
    left.write_text("left")

    def delete_then_scan(path):
        if str(path) == str(deleted) and deleted.exists():
            deleted.rmdir()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", delete_then_scan)
    assert purge(deployment, "bob", known={"bob"}).remains == []
    assert not deleted.exists()
    assert not left.exists()


@pytest.mark.parametrize("name", ["log", "buffer"])
def test_a_start_wipes_what_a_commit_that_was_cut_short_left_in_free_pages(storage, name):
    records = [random_record(seed, tenant="bob") for seed in range(60)]
    SqliteLog(storage).append(records)
    fill(storage, records)
    kept = store_text(storage, "ann", seed=99)
    for database in (SqliteLog(storage), ReplayBuffer(storage)):
        database.erase("bob", time.time())
    content = (file := storage.folder / f"{name}.sqlite").read_bytes()
    pages = [content[at : at + 4096] for at in range(0, len(content), 4096)]
    file.write_bytes(b"".join(page if any(page) else b"left" * 1024 for page in pages))
    assert places_of([b"left"], storage.state_dir) == [name]
    for _ in range(3):
        start(storage)
    assert (places_of([b"left"], storage.state_dir), places_of(kept, storage.state_dir)) == ([], EVERYWHERE)
    assert file.stat().st_size == len(content)


def test_retention_is_kept_with_the_state_and_covers_every_model(storage):
    old_model = start(keeping(replace(storage, target_fingerprint="older"), 365))
    text = store_text(old_model.storage, "bob", days_old=40)
    for flags in (storage, replace(storage, target_fingerprint="older"), replace(storage, retention_bytes=1)):
        assert start(flags).storage.retention_seconds == 365 * DAY
        assert places_of(text, storage.state_dir) == EVERYWHERE
    start(keeping(storage, 30))
    assert places_of(text, storage.state_dir) == []


def test_a_replica_that_restarts_with_older_flags_does_not_undo_a_change(storage):
    older, newer = keeping(storage, 1), keeping(storage, 365)
    assert [start(flags).storage.retention_seconds / DAY for flags in (older, newer, older)] == [1, 365, 365]


def test_a_damaged_record_stops_deletion_and_is_rebuilt_from_the_store(storage):
    text = store_text(start(keeping(storage, 365)).storage, "bob", days_old=40)
    (storage.state_dir / "deployment.sqlite").write_bytes(b"garbage" * 1000)
    sweeper = Sweeper(Deployment(storage))
    assert "deployment.sqlite" in wait_until(lambda: sweeper.error)
    sweeper.stop()
    (storage.state_dir / "deployment.sqlite").unlink()
    assert start(storage).storage.retention_seconds == 365 * DAY
    assert places_of(text, storage.state_dir) == EVERYWHERE


@pytest.mark.parametrize("origin", ["apart", "seeded from staging", "a clone of production"])
def test_a_purge_on_staging_does_not_travel_with_its_checkpoints(storage, tmp_path, weights, origin):
    production, staging = storage, replace(storage, state_dir=tmp_path / "staging")
    if origin == "seeded from staging":
        start(staging)
        copy_checkpoints(staging, production)
    text = store_text((running := start(production)).storage, "default")
    ours = promote(running, weights("ours"), ["default"])
    if origin == "a clone of production":
        shutil.copytree(production.state_dir, staging.state_dir)
    purge(start(staging), "default", known={"default"})
    for _ in range(2):
        promote(start(staging), weights("theirs"))
    shutil.rmtree(staging.state_dir / "checkpoints" / staging.namespace / "v1", ignore_errors=True)
    copy_checkpoints(staging, production)
    restarted = start(production)
    drafts = restarted.registry().read().drafts
    assert (restarted.record.purges, drafts.versions) == ({}, [ours])
    assert "v2" in prune_checkpoints(restarted.storage, lambda: drafts)
    assert places_of([*text, b"ours"], production.state_dir / "checkpoints") == ["features", "v1"]
    assert places_of(text, production.state_dir) == EVERYWHERE


def test_a_clone_of_the_state_folder_deletes_nothing_in_the_store_of_its_original(storage, tmp_path):
    text = store_text(start(replace(storage, checkpoint_url=str(tmp_path / "store"))).storage, "default")
    shutil.copytree(storage.state_dir, tmp_path / "staging")
    with pytest.raises(Unavailable, match="last used with another state folder"):
        purge(Deployment(replace(storage, state_dir=tmp_path / "staging")), "default")
    assert places_of(text, tmp_path / "store") == ["features"]


@pytest.mark.parametrize("model", ["target", "other"])
def test_deployments_that_share_a_store_erase_their_own_and_name_the_others(storage, tmp_path, weights, model):
    ours = replace(storage, checkpoint_url=str(tmp_path / "store"))
    start(ours)
    theirs = start(keeping(replace(ours, state_dir=tmp_path / "theirs", target_fingerprint=model), 365))
    text = store_text(theirs.storage, "bob", days_old=40)
    promote(theirs, weights("theirs"))
    [remainder] = purge(start(ours), "bob", known={"bob"}).remains
    assert remainder.startswith("another deployment's v1, features in")
    assert places_of(text, tmp_path) == EVERYWHERE


def test_copied_drafts_are_neither_adopted_nor_deleted_nor_overwritten_in_silence(storage, tmp_path, weights):
    production, staging = start(storage), start(replace(storage, state_dir=tmp_path / "staging"))
    ours = promote(production, weights("ours"))
    for number in range(3):
        promote(staging, weights(f"theirs {number}"))
    copy_checkpoints(staging.storage, storage)

    registry = start(storage).registry()
    registry.update(lambda state: state.drafts.pin("v1"))
    assert registry.read().drafts.versions == [ours]
    assert prune_checkpoints(production.storage, lambda: registry.read().drafts) == ["v1", "v2", "v3"]
    assert registry.store.list_versions() == ["v1", "v2", "v3"]
    with pytest.raises(BadCheckpoint, match="overwritten by a copy"), registry.store.fetch(ours, storage.downloads):
        pass
    with pytest.raises(Conflict, match="copy of another deployment's v2"):
        promote(production, weights("ours again"))

    fresh = replace(storage, state_dir=tmp_path / "fresh")
    copy_checkpoints(staging.storage, fresh)
    drafts = start(fresh).registry().read().drafts
    assert (drafts.active(), drafts.find("v3").reason[:34]) == ("v3", "taken over from another deployment")


def test_an_absent_store_is_not_taken_for_an_empty_one(storage, weights):
    deployment = start(storage)
    version, registry = promote(deployment, weights("ours")), deployment.registry()
    (storage.folder / "registry.sqlite").unlink()
    with moved_away(storage.state_dir / "checkpoints"):
        for call in (registry.read, deployment.require_store, lambda: store_text(deployment.storage, "bob")):
            with pytest.raises(StoreAbsent):
                call()
        with pytest.raises(StoreAbsent), registry.store.fetch(version, storage.downloads):
            pass
    assert registry.read().drafts.active() == "v1"


def test_a_new_pod_finds_the_record_after_a_change_of_model_or_store_and_an_old_dump(storage, services, tmp_path):
    def pod(**changes):
        return replace(flags, state_dir=tmp_path / uuid.uuid4().hex, **changes)

    flags = replace(storage, redis_url=services.redis, checkpoint_url=str(tmp_path / "first"))
    client, first = redis.Redis.from_url(services.redis), start(keeping(pod(), 365))
    dump = {key: client.get(key) for key in client.scan_iter("*:deployment")}
    until = purge(first, "bob", known={"bob"}).until
    client.mset(dump)
    for changes in ({}, {"target_fingerprint": "other"}, {"checkpoint_url": str(tmp_path / "second")}):
        found = start(pod(**changes))
        assert (found.storage.deployment_ids, found.record.purges) == (first.storage.deployment_ids, {"bob": until})
        assert found.storage.retention_seconds == 365 * DAY
    assert start(pod(target_fingerprint="third", checkpoint_url=str(tmp_path / "third"))).record.purges == {}


def test_the_state_of_an_operators_own_machine_never_mixes_with_a_clusters(storage, services, tmp_path):
    flags = replace(storage, redis_url=services.redis, checkpoint_url=str(tmp_path / "store"))
    text = store_text(start(keeping(flags, 365)).storage, "ann")
    own = start(keeping(replace(storage, state_dir=tmp_path / "own"), 1))
    own_text = store_text(own.storage, "ann", seed=1)
    purge(own, "default", known={"default"})
    options = {"redis": services.redis, "checkpoint_store": flags.checkpoint_url, "state_dir": str(tmp_path / "own")}
    (tmp_path / "cluster.yaml").write_text(json.dumps(options))

    assert "Not erased: whatever this deployment's replicas hold" in outrider(
        None, "purge", "ann", "--config", tmp_path / "cluster.yaml"
    )
    with pytest.raises(Unavailable, match="not known to belong to the deployment in this Redis"):
        start(replace(flags, state_dir=tmp_path / "own"))
    cluster = start(flags)
    assert (list(cluster.record.purges), cluster.storage.retention_seconds) == (["ann"], 365 * DAY)
    assert (places_of(text, tmp_path), places_of(own_text, tmp_path)) == ([], EVERYWHERE)
    assert list(Deployment(own.storage).read().other_stores) == []


def test_a_purge_that_could_not_be_stored_says_to_run_it_again(storage):
    store_text(start(storage).storage, "bob")
    (storage.state_dir / "deployment.sqlite").write_bytes(b"garbage" * 1000)
    with pytest.raises(Unavailable, match=r"could not be stored, so run it again.*deployment\.sqlite"):
        purge(offline(storage), "bob")


def test_a_topic_takes_the_given_retention_and_a_purge_says_when_its_records_expire(storage, services):
    flags = replace(storage, kafka=KafkaConfig(services.kafka, storage.namespace))
    sink = PurgeAwareSink(start(keeping(flags, 365)), open_sink)
    sink.append([random_record(tenant="bob")])
    sink.close()
    assert read_topic_retention(flags.kafka) > 365 * DAY
    result = purge(start(keeping(flags, 3)), "bob", known={"bob"})
    end = time.strftime("%Y-%m-%d %H:%M", time.gmtime(result.until + 3.1 * DAY + 59))
    topic = f"{storage.namespace} at {services.kafka}"
    assert result.remains == [f"records in the Kafka topic {topic}, which no trainer will use, until {end} UTC"]


def test_s3_works_with_credentials_for_a_prefix_and_no_bucket_is_made(storage, s3, weights):
    flags = replace(storage, checkpoint_url=f"s3://{BUCKET}/{PREFIX}/{storage.namespace}")
    with s3.acting_as("prefix") as files:
        deployment = start(flags)
        store_text(deployment.storage, "bob")
        version = promote(deployment, weights("weights from bob"))
        with deployment.registry().store.fetch(version, storage.downloads) as folder:
            assert (folder / "model.safetensors").read_text() == "weights from bob"
        assert purge(deployment, "bob").drafts == ["v1"]
        assert {name.split("/")[-2] for name in files.find(flags.checkpoint_url)} == {"decisions", "deployments"}
        with pytest.raises(Unavailable, match="s3://missing"):
            start(replace(storage, checkpoint_url="s3://missing/drafts"))
    with s3.acting_as("full") as files:
        assert files.ls("") == [BUCKET]


@pytest.mark.parametrize("kind", ["a draft", "a shard"])
def test_a_delete_that_s3_denies_fails_the_purge(storage, s3, weights, kind):
    flags = replace(storage, checkpoint_url=f"s3://{BUCKET}/{storage.namespace}")
    with s3.acting_as("full"):
        deployment = start(flags)
        promote(deployment, weights("weights from bob")) if kind == "a draft" else store_text(deployment.storage, "bob")
    with s3.acting_as("no_delete"), pytest.raises(Unavailable, match=r"not finished.*Access Denied"):
        purge(Deployment(flags), "bob")
    with s3.acting_as("full") as files:
        start(flags)
        assert not [name for name in files.find(flags.checkpoint_url) if name.endswith(".safetensors")]


class TestStateWithoutARecord:
    """State as release 7a5ff5d left it."""

    def write_purge(self, storage, tenant):
        (folder := storage.state_dir / "checkpoints" / "purges").mkdir(parents=True, exist_ok=True)
        (folder / f"{tenant}.json").write_text(
            json.dumps({"format_version": 1, "tenant": tenant, "until": time.time()})
        )

    def test_the_first_start_deletes_only_what_is_past_its_retention(self, storage, weights):
        older = replace(storage, target_fingerprint="older", retention_seconds=365 * DAY)
        expired, kept = store_text(older, "bob", days_old=40), store_text(older, "bob", seed=1)
        publish(Registry(older), weights("weights from bob"), tenants=["bob"])
        self.write_purge(storage, "bob")  # copied from elsewhere: no registry here has noted it
        start(replace(storage, retention_bytes=1, features_bytes=1))
        assert places_of(expired, storage.state_dir) == []
        assert places_of([*kept, b"weights from bob"], storage.state_dir) == [*EVERYWHERE, "v1"]

    def test_its_own_purge_is_finished_and_spares_what_came_later(self, storage, weights):
        text, registry = store_text(storage, "bob"), Registry(storage)
        publish(registry, weights("before"), tenants=["bob"])
        self.write_purge(storage, "bob")
        later = store_text(storage, "bob", seed=1)
        registry.update(lambda state: state.drafts.purges.update(bob=time.time()))
        publish(registry, weights("after"), tenants=["bob"])
        start(storage)
        assert places_of([*text, b"before"], storage.state_dir) == []
        assert places_of([*later, b"after"], storage.state_dir) == [*EVERYWHERE, "v2"]

    def test_it_claims_nothing_of_another_server_in_a_shared_store(self, storage, tmp_path, weights):
        ours = replace(storage, checkpoint_url=str(tmp_path / "store"))
        theirs = replace(ours, state_dir=tmp_path / "theirs", target_fingerprint="other", retention_seconds=365 * DAY)
        text = store_text(theirs, "bob", days_old=40)
        publish(Registry(theirs), weights("weights from bob"), tenants=["bob"])
        assert purge(start(ours), "bob", known={"bob"}).remains
        assert places_of([*text, b"weights from bob"], tmp_path / "store") == ["features", "v1"]

    def test_its_drafts_are_not_stranded_by_a_new_template_at_the_first_start(self, storage, weights):
        old, new, newer = (replace(storage, target_fingerprint=name, weights="same") for name in ("a", "b", "c"))
        publish(Registry(old), weights("old"))
        assert start(new).describe_left_behind()[0].startswith("v1: learned for other models (a-")
        assert [start(flags).storage.target_fingerprint for flags in (old, new, newer)] == ["a", "b", "b"]

    def test_its_drafts_are_found_while_no_record_can_be_written(self, storage, weights):
        publish(Registry(storage), weights("old"))
        (storage.state_dir / "deployment.sqlite").symlink_to(storage.state_dir / "missing" / "folder")
        deployment = Deployment(storage)
        assert (deployment.registry().read().drafts.active(), deployment.is_known) == ("v1", False)

    @pytest.mark.parametrize("elsewhere", ["drafts", "some drafts", "hidden states"])
    def test_a_purge_fails_until_it_is_told_where_the_rest_is(self, storage, tmp_path, weights, elsewhere):
        flags = replace(storage, checkpoint_url=str(tmp_path / "store"))
        text = store_text(flags, "bob")
        if elsewhere == "hidden states":
            fill(storage, [random_record(1, tenant="bob", has_features=True)])
            Registry(storage).read()
        else:
            publish(Registry(storage if "some" in elsewhere else flags), weights("first"), tenants=["bob"])
            publish(Registry(flags), weights("weights from bob"), tenants=["bob"])
        with pytest.raises(Unavailable, match="in no known checkpoint store"):
            purge(offline(storage), "bob")
        start(flags)
        assert places_of([*text, b"weights from bob"], tmp_path / "store") == []
        assert purge(offline(storage), "bob").remains == []

    def test_the_store_in_the_state_folder_is_found_when_another_is_given(self, storage, tmp_path):
        text = store_text(storage, "bob")
        purge(start(replace(storage, checkpoint_url=str(tmp_path / "store"))), "bob")
        assert places_of(text, tmp_path) == []
        assert ReplayBuffer(storage).contents().records == 0
