"""What a replica reads when it polls the registry and the deployment's record, and that it misses no change."""

import json
import time
from dataclasses import replace

import pytest

from outrider_learning.deployment.deployment import Deployment
from outrider_learning.deployment.record import DeploymentRecord
from outrider_learning.errors import Unavailable
from outrider_learning.registry.backends import open_registry_backend
from outrider_learning.registry.registry import Registry
from outrider_learning.registry.state import Lease
from tests.learning.rig import version_of


@pytest.fixture(params=["sqlite", "redis"])
def storage(storage, request):
    return replace(storage, redis_url=request.getfixturevalue("own_redis").url) if request.param == "redis" else storage


def count_whole_reads(*backends):
    reads = []
    for backend in backends:
        backend.get = lambda get=backend.get: reads.append(None) or get()
    return reads


def overwrite(storage, document):
    backend = open_registry_backend(storage)
    assert backend.compare_and_set(backend.get(), document)


def test_a_replica_reads_the_registry_again_only_when_the_drafts_or_the_switch_change(storage):
    writer, replica = Registry(storage), Registry(storage)
    writer.read()
    reads = count_whole_reads(replica._backend)
    for number in range(3):
        writer.update(lambda state: setattr(state, "lease", Lease(token="one", expires=time.time())))
        writer.update(lambda state, number=number: setattr(state.request_job("manual"), "progress", number / 3))
        assert replica.poll().speculation
    assert len(reads) == 1
    writer.update(lambda state: setattr(state, "speculation", False))
    assert not replica.poll().speculation
    writer.update(lambda state: state.drafts.pin("base"))
    assert replica.poll().drafts.pins == replica.poll().drafts.pins == {"model": "base"}
    assert len(reads) == 3


def test_a_registry_that_was_restored_emptied_or_damaged_never_looks_unchanged(storage, tmp_path):
    other, replica = replace(storage, state_dir=tmp_path / "other", redis_url=None), Registry(storage)
    for each, lineage in ((storage, "ours"), (other, "theirs")):
        Registry(each).update(lambda state, lineage=lineage: state.drafts.pin("base", lineage))
    ours = replica.poll().drafts
    overwrite(storage, open_registry_backend(other).get())
    assert (replica.poll().drafts.epoch, replica.poll().drafts.pins) == (ours.epoch, {"theirs": "base"})
    overwrite(storage, b"")
    assert replica.poll().drafts == replica.poll().drafts == ours  # rebuilt from the store
    overwrite(storage, b"{")
    for _ in range(2):
        with pytest.raises(Unavailable, match="damaged"):
            replica.poll()


def test_every_write_of_a_release_without_digests_is_seen(storage):
    replica = Registry(storage)
    replica.read()
    content = json.loads(open_registry_backend(storage).get())
    del content["digest"]
    for is_on in (True, False, True):
        assert replica.poll().drafts.epoch == 0
        overwrite(storage, json.dumps(content | {"speculation": is_on}, separators=(",", ":")).encode())
        assert replica.poll().speculation == is_on


def test_a_purge_that_could_not_be_written_is_tried_again_at_the_next_poll(storage):
    def refuse(*_):
        raise Unavailable("read-only")

    replica = Registry(storage)
    replica.update(lambda state: state.drafts.promote(version_of(state.drafts.reserve_name(), "base")))
    purges = dict.fromkeys(replica.poll().drafts.versions[0].tenants, time.time() + 1)
    replica._backend.compare_and_set = refuse
    with pytest.raises(Unavailable):
        replica.apply_purges(replica.poll(), purges)
    del replica._backend.compare_and_set
    replica.apply_purges(replica.poll(), purges)
    assert replica.read().drafts.versions[0].state == "purged"


def test_the_deployments_record_is_read_again_only_when_it_changes_and_is_put_back_when_it_is_lost(storage):
    writer, replica = Deployment(storage), Deployment(storage)
    for deployment in (writer, replica, writer, replica):
        deployment.read()
    backends = [polled.backend for polled in (replica._local_backend, *replica._shared_backends)]
    reads = count_whole_reads(*backends)
    replica.read()
    assert reads == []
    writer.add(DeploymentRecord(purges={"ann": 1.0}))
    writer.read()
    replica.read()
    assert (replica.record.purges, len(reads)) == ({"ann": 1.0}, len(backends))
    for backend in backends:
        backend.compare_and_set(backend.get(), b"")
    replica.read()
    assert [json.loads(backend.get())["purges"] for backend in backends] == [{"ann": 1.0}] * len(backends)
