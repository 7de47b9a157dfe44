"""What was learned under one set of options, served under another; and faults in calls between steps."""

import pytest

from outrider_learning.config import Storage
from outrider_learning.registry.registry import Registry
from outrider_services.tools.admin_client.client import AdminClient, CommandError
from tests.learning.rig import publish
from tests.services.rig import OPTIONS, serving, wait_until


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "state", "target", "draft")


def test_split_placement_skips_a_domains_draft_with_a_notice(storage, target, student, caplog):
    publish(Registry(storage), student)
    publish(Registry(storage), student, "model/sql")
    with serving(target, student, storage=storage, deadline=30) as rig:
        rig.run(rig.replicas.add_draft()).result()
        wait_until(lambda: rig.complete(speculation=2).speculation["draft_version"] == "v1")
        draft = wait_until(lambda: (status := rig.replica("draft"))["skipped_drafts"] and status)
        assert draft["skipped_drafts"] == ["model/sql"]
        assert [(status["draft_error"], status["error"]) for status in (draft, rig.replica("target"))] == [
            (None, None)
        ] * 2
        with pytest.raises(CommandError, match="v2 is active, but the shared draft serves model/sql"):
            AdminClient(rig.url, None).wait_until_serving(lineage="model/sql")
    assert caplog.text.count("the shared draft stands in for model/sql") == 1


def test_domains_beyond_the_memory_wait_for_room(storage, target, student, monkeypatch):
    monkeypatch.setitem(OPTIONS, "domain_memory_gb", 1.5 * (student / "model.safetensors").stat().st_size / 2**30)
    registry = Registry(storage)
    for domain in ("sql", "math"):
        publish(registry, student, f"model/{domain}")
    with serving(target, student, storage=storage) as rig:
        status = wait_until(lambda: (status := rig.replica("target"))["skipped_drafts"] and status)
        assert (status["max_domains"], status["skipped_drafts"], status["draft_error"]) == (1, ["model/math"], None)
        registry.update(lambda state: state.drafts.pin("base", "model/sql"))
        wait_until(lambda: rig.replica("target")["draft_versions"] == {"model": "base", "model/math": "v2"})
        wait_until(lambda: rig.replica("target")["skipped_drafts"] == [])


def test_a_swap_or_a_status_that_fails_stops_no_request_and_the_swap_is_tried_again(
    storage, target, student, monkeypatch
):
    monkeypatch.setattr("outrider_learning.serving.draft_updater._RETRY_LOAD_S", 0.1)
    with serving(target, student, storage=storage) as rig:
        expected = rig.complete().choices
        rig.engine.stats = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            rig.run(rig.host.status()).result(60)
        del rig.engine.stats
        rig.engine.swap_draft = lambda draft: 1 / 0
        publish(Registry(storage), target)
        wait_until(lambda: rig.replica("target")["draft_error"] == "division by zero")
        assert rig.complete().choices == expected
        del rig.engine.swap_draft
        wait_until(lambda: ((status := rig.replica("target"))["draft_version"], status["draft_error"]) == ("v1", None))
        assert rig.host._learning._updater._failed_loads == {}
