import json
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import redis

from outrider_learning.errors import BadCheckpoint, Conflict, NotFound, Unavailable
from outrider_learning.registry.backends import open_registry_backend
from outrider_learning.registry.checkpoints import CheckpointStore
from outrider_learning.registry.drafts import Drafts
from outrider_learning.registry.registry import Registry
from outrider_learning.registry.state import Lease, State
from tests.learning.rig import publish, version_of


def promote(drafts, **fields):
    drafts.promote(version_of(drafts.reserve_name(), drafts.head(), **fields))


def with_versions(count):
    drafts = Drafts()
    for _ in range(count):
        promote(drafts)
    return drafts


def test_concurrent_writers_lose_nothing(any_storage):
    def reserve(_):
        registry = Registry(any_storage)
        return [registry.update(lambda state: state.drafts.reserve_name()) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        names = [name for own in pool.map(reserve, range(4)) for name in own]
    assert sorted(names) == sorted(f"v{number}" for number in range(1, 41))
    assert CheckpointStore(any_storage).read_decisions().last_number == 40


def test_namespaces_are_apart(any_storage, target):
    publish(Registry(any_storage), target)
    assert Registry(any_storage).read().drafts.active() == "v1"
    assert Registry(replace(any_storage, target_fingerprint="another")).read().drafts.active() == "base"


def test_a_lost_registry_is_rebuilt_with_its_decisions(any_storage, target, services):
    def lose():
        redis.Redis.from_url(services.redis).flushall()
        (any_storage.folder / "registry.sqlite").unlink(missing_ok=True)

    registry = Registry(any_storage)
    for _ in range(3):
        publish(registry, target)
    registry.update(lambda state: state.drafts.roll_back("worse"))
    registry.update(lambda state: state.drafts.pin("v1"))
    before = registry.read().drafts
    lose()
    assert registry.read().drafts == before
    assert (before.head(), before.active()) == ("v2", "v1")

    folder = any_storage.state_dir / "checkpoints" / any_storage.namespace
    shutil.rmtree(folder / "decisions")
    (folder / "v3" / "manifest.json").unlink()
    lose()
    drafts = registry.read().drafts
    assert ([version.version for version in drafts.versions], drafts.active()) == (["v1", "v2"], "v2")
    assert drafts.reserve_name() == "v4"


def test_a_registry_that_restarts_from_an_old_dump_gets_its_rollback_back(any_storage, target):
    registry, backend = Registry(any_storage), open_registry_backend(any_storage)
    publish(registry, target)
    dump = backend.get()
    registry.update(lambda state: state.drafts.roll_back("worse"))
    assert backend.compare_and_set(backend.get(), dump)
    assert not backend.compare_and_set(b"stale", b"")
    registry.reconcile()
    assert registry.read().drafts.active() == "base"


@pytest.mark.parametrize("num_lost", [1, 3])
def test_a_change_on_top_of_an_old_dump_keeps_the_changes_that_the_dump_lacks(any_storage, num_lost):
    registry, backend = Registry(any_storage), open_registry_backend(any_storage)
    registry.update(lambda state: state.drafts.reserve_name())
    dump = backend.get()
    for lineage in "abc"[:num_lost]:
        registry.update(lambda state, lineage=lineage: state.drafts.pin("base", lineage))
    backend.compare_and_set(backend.get(), dump)
    registry.update(lambda state: state.drafts.pin("base", "z"))
    assert registry.read().drafts == registry.store.read_decisions()
    assert "".join(registry.read().drafts.pins) == "abc"[:num_lost] + "z"


@pytest.mark.parametrize(("document", "message"), [(b"{", "damaged"), (b'{"format_version": 2}', "format 2")])
def test_an_unreadable_document_is_never_overwritten(any_storage, document, message):
    open_registry_backend(any_storage).compare_and_set(b"", document)
    with pytest.raises(Unavailable, match=message):
        Registry(any_storage).update(lambda state: state.drafts.unpin())
    assert open_registry_backend(any_storage).get() == document


def test_a_lease_changes_hands_only_once_it_has_expired_and_then_fences_the_old_holder():
    state = State()
    state.take_lease(Lease(token="first", expires=time.time() + 100))
    job = state.request_job("manual")
    job.state, job.attempts = "running", 1
    with pytest.raises(Conflict):
        state.take_lease(Lease(token="second", expires=time.time() + 100))
    state.lease.expires = time.time() - 1
    state.take_lease(Lease(token="second", expires=time.time() + 100))
    assert job.state == "queued"
    with pytest.raises(Conflict, match="taken over"):
        state.require_lease("first")


def test_a_rolled_back_version_never_returns_by_itself():
    drafts = with_versions(2)
    drafts.roll_back("worse")
    with pytest.raises(Conflict, match="has had its turn"):
        drafts.promote(version_of("v2", "v1"))
    with pytest.raises(Conflict, match="v1 has become active"):
        drafts.promote(version_of("v7", "v2"))
    with pytest.raises(Conflict, match="v1 is active, not 'v2'"):
        drafts.roll_back("a retry", expected="v2")
    promote(drafts)
    drafts.roll_back("worse")
    assert drafts.active() == "v1"
    drafts.roll_back("worse")
    with pytest.raises(Conflict, match="nothing to roll back"):
        drafts.roll_back("worse")


def test_activating_undoes_a_rollback_and_learning_goes_on():
    drafts = with_versions(1)
    drafts.roll_back("by mistake")
    drafts.pin("v1")
    drafts.activate("v1")
    assert (drafts.active(), drafts.pins, drafts.find("v1").state) == ("v1", {}, "promoted")
    promote(drafts)
    assert (drafts.active(), drafts.previous("v2")) == ("v2", "v1")


def test_a_pin_always_wins():
    drafts = with_versions(2)
    drafts.pin("v1")
    for change in (promote, lambda drafts: drafts.roll_back("worse")):
        with pytest.raises(Conflict, match="v1 is pinned"):
            change(drafts)
    with pytest.raises(NotFound):
        drafts.pin("v9")
    assert drafts.active() == "v1"
    drafts.unpin()
    assert drafts.active() == "v2"


def test_pruning_spares_the_previous_version_however_old():
    drafts = with_versions(2)
    for _ in range(70):
        promote(drafts)
        drafts.roll_back("worse")
    promote(drafts)
    assert [version.version for version in drafts.versions if version.stored] == [
        "v2",
        "v69",
        "v70",
        "v71",
        "v72",
        "v73",
    ]
    assert len(drafts.versions) == 51
    with pytest.raises(Conflict, match="pruned"):
        drafts.pin("v60")
    drafts.roll_back("worse")
    assert drafts.active() == "v2"


def test_a_purge_retires_even_a_pinned_version_and_one_that_was_in_flight():
    drafts = Drafts()
    promote(drafts, tenants=["alice"])
    promote(drafts, tenants=["alice", "bob"])
    drafts.pin("v2")
    in_flight = version_of("v3", "v1", tenants=["alice", "bob"])
    purges = {"bob": time.time()}
    assert drafts.purge(purges) == ["v2"]
    assert (drafts.active(), drafts.pins.get("model")) == ("v1", None)
    drafts.promote(in_flight)
    assert (drafts.purge(purges), drafts.active()) == (["v3"], "v1")
    drafts.promote(version_of("v4", "v1", tenants=["bob"], oldest={"bob": purges["bob"] + 1}))
    assert (drafts.purge(purges), drafts.active()) == ([], "v4")
    with pytest.raises(Conflict, match="purged"):
        drafts.pin("v2")


@pytest.mark.parametrize("url", [None, "memory://"])
def test_the_store_returns_what_was_put_and_refuses_damage(storage, target, url):
    storage = replace(storage, checkpoint_url=url and url + uuid.uuid4().hex)
    registry = Registry(storage)
    version, store = publish(registry, target), registry.store
    weights = (target / "model.safetensors").read_bytes()
    with store.fetch(version, storage.downloads) as folder:
        assert (folder / "model.safetensors").read_bytes() == weights

    manifest = json.load(store.open("v1", "manifest.json"))
    damages = [
        ("model.safetensors", weights[:-1], "checksum of its model.safetensors"),
        ("config.json", b"{}", "checksum of its config.json"),
        ("manifest.json", json.dumps(manifest | {"namespace": "other-model"}).encode(), "of the models other-model"),
        ("manifest.json", b"", "incomplete"),
    ]
    for name, content, message in damages:
        store._files.pipe_file(store._path("v1", name), content)
        with pytest.raises(BadCheckpoint, match=message), store.fetch(version, storage.downloads):
            pass
    assert list(storage.downloads.glob("*")) == []
    store.delete("v1")
    assert store.list_versions() == []
