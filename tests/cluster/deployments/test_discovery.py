"""Finding replicas, with stand-ins for Serve's handles."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, RayTaskError

from outrider.errors import StartupError
from outrider_cluster.deployments.discovery import ServeDiscovery


def handle_giving(*outcomes):
    async def give(outcome):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def fetch():
        return [SimpleNamespace(get_async=lambda outcome=outcome: give(outcome)) for outcome in outcomes]

    return SimpleNamespace(broadcast=lambda question: SimpleNamespace(_fetch_replica_results_async=fetch))


def test_a_start_that_can_never_find_the_target_ends_with_the_cause(monkeypatch, caplog):
    monkeypatch.setattr("outrider_cluster.deployments.discovery._RETRY_S", 0)
    renamed = SimpleNamespace(broadcast=lambda question: object())
    monkeypatch.setattr("ray.serve.get_deployment_handle", lambda *_: renamed)
    with pytest.raises(StartupError, match=r"cannot find the target.*_fetch_replica_results_async"):
        asyncio.run(asyncio.wait_for(ServeDiscovery().wait_for("target", "facts"), 60))
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_start_waits_for_a_role_that_is_not_deployed_yet(monkeypatch, caplog):
    monkeypatch.setattr("outrider_cluster.deployments.discovery._RETRY_S", 0)
    handles = [handle_giving("facts"), *[None] * 50]
    monkeypatch.setattr("ray.serve.get_deployment_handle", lambda *_: handles.pop() or {}["absent"])
    assert asyncio.run(ServeDiscovery().wait_for("target", "facts")) == "facts"
    assert not caplog.records


def test_a_replicas_error_is_shown_until_it_passes_and_a_dead_one_is_only_left_out():
    discovery, cause = ServeDiscovery(), RuntimeError("the engine's thread has stopped: out of memory")
    cases = [(RayTaskError("address", "", cause).as_instanceof_cause(), str(cause)), (ActorDiedError(), None)]
    for error, shown in cases:
        discovery._handles["target"] = handle_giving(error, "here")
        assert (asyncio.run(discovery.ask("target", "address", 60)), discovery.error) == (["here"], shown)
