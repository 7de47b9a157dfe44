"""Finding replicas, with stand-ins for Serve's handles."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.exceptions import ActorDiedError, GetTimeoutError, RayTaskError
from ray.serve.handle import DeploymentBroadcastResponse

from outrider.errors import StartupError
from outrider_cluster.deployments import address_book
from outrider_cluster.deployments.discovery import ServeDiscovery
from outrider_services.rpc.address import Address

FROZEN, DEPLOYMENT = object(), SimpleNamespace(name="Draft", app_name="outrider-draft")


class Call:
    """One replica's part of a broadcast."""

    def __init__(self, outcome):
        self._outcome = outcome

    def get(self, timeout):
        if self._outcome is FROZEN:
            raise GetTimeoutError
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    async def get_async(self):
        return await asyncio.Future() if self._outcome is FROZEN else self.get(None)


def handle_giving(*outcomes, is_listed=True):
    async def send():
        return list(map(Call, outcomes)) if is_listed else await asyncio.Future()

    handle = SimpleNamespace(broadcast=lambda _: DeploymentBroadcastResponse(send(), asyncio.get_running_loop()))
    handle.options = lambda: handle
    return handle


def test_a_start_that_can_never_find_the_target_ends_with_the_cause(monkeypatch, caplog):
    monkeypatch.setattr("outrider_cluster.deployments.discovery._RETRY_S", 0)
    renamed = SimpleNamespace(options=object)
    monkeypatch.setattr("ray.serve.get_deployment_handle", lambda *_: renamed)
    with pytest.raises(StartupError, match=r"cannot find the target.*broadcast"):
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
    cases = [(RayTaskError("status", "", cause).as_instanceof_cause(), str(cause)), (ActorDiedError(), None)]
    for error, shown in cases:
        discovery._handles["target"] = handle_giving(error, "here")
        assert (asyncio.run(discovery.ask("target", "status", 60)), discovery.error) == (["here"], shown)


@pytest.mark.parametrize(("is_listed", "answers"), [(True, ["one", "two"]), (False, [])])
def test_a_frozen_replica_hides_no_other_and_a_controller_that_is_down_is_no_fault(is_listed, answers):
    discovery = ServeDiscovery()
    discovery._handles["target"] = handle_giving("one", FROZEN, "two", is_listed=is_listed)
    assert (asyncio.run(discovery.ask("target", "status", 0.05)), discovery.error) == (answers, None)


def test_serves_copy_of_the_router_lists_the_addresses_in_the_replicas_metadata(monkeypatch):
    async def run(*metadata):
        config = address_book.router_config("draft")
        router = config.get_request_router_class()(DEPLOYMENT, SimpleNamespace(value="REPLICA"))
        router.initialize_state(**config.request_router_kwargs)
        router.update_replicas([Mock(replica_metadata=each) for each in metadata])
        return await ServeDiscovery().addresses("draft")

    monkeypatch.setattr("ray.serve.get_deployment_handle", lambda *_: handle_giving())
    address = Address("one", "::1", 1234, b"\xff" * 32, b"\0" * 32)
    of_an_earlier_release = {}
    assert asyncio.run(run(json.loads(json.dumps(address_book.to_metadata(address))), of_an_earlier_release)) == [
        address
    ]
    assert asyncio.run(run()) == []
