"""A node's metrics port. Each port stands for a node. tests/cluster/test_nodes.py has Prometheus scrape real ones."""

import asyncio
import socket
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider_learning.config import Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.supervisor.lease import LeaseHolder
from outrider_services.gateway import node_metrics
from outrider_services.gateway.admin.routes import AdminRoutes
from outrider_services.gateway.metrics import exposition, node_server
from outrider_services.gateway.node_metrics import NodeMetrics
from tests.ports import reserve_port
from tests.services.rig import MODEL, OPEN, serving, wait_until
from tests.services.workers.test_figures import in_one_step

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return Storage(tmp_path_factory.mktemp("state"), "target", "draft")


@pytest.fixture(scope="module")
def two(target, storage):
    with (
        serving(target, storage=storage, vllm_metrics=True) as rig,
        httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"}) as rig.scraper,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(exposition, "LIFETIME_S", 0)
        rig.run(rig.replicas.add_target()).result()
        rig.complete()
        yield rig


@contextmanager
def on_node(rig, port, serve):
    metrics = NodeMetrics(HOST, port, MODEL, vllm_metrics=True)

    async def start():
        serve(metrics)
        await asyncio.sleep(0)

    rig.run(start()).result()
    try:
        yield metrics
    finally:
        rig.run(metrics.stop()).result()


def as_target(rig, index):
    return lambda metrics: metrics.serve_model(rig.replicas.running["target"][index].status)


def as_gateway(rig, admin):
    [gateway] = rig.replicas.running["gateway"]
    return lambda metrics: metrics.serve_gateway(lambda: asyncio.to_thread(gateway.status), gateway.metrics, admin)


def parse(response):
    samples = [one for family in text_string_to_metric_families(response.text) for one in family.samples]
    series = {(one.name, frozenset(one.labels.items())): one.value for one in samples}
    assert len(series) == len(samples)
    return series


def scrape(rig, port):
    return parse(rig.scraper.get(f"http://{HOST}:{port}/metrics").raise_for_status())


def labels(series, name, label="replica"):
    return sorted(dict(pairs)[label] for found, pairs in series if found == name)


def test_the_nodes_together_have_a_gateways_series_and_ask_no_other_replica(two, storage, monkeypatch):
    ports, admin = [reserve_port(), reserve_port()], AdminRoutes(storage, {}, OPEN, two.replicas, learn=True)
    names = sorted(entry["replica"] for entry in two.statuses("target"))
    whole, asked, ask = parse(two.http.get("/metrics")), [], two.replicas.ask
    with ExitStack() as stack:
        for serve in (as_gateway(two, admin), as_gateway(two, admin)):
            stack.enter_context(on_node(two, ports[0], serve))
        for index in (0, 1):
            stack.enter_context(on_node(two, ports[1], as_target(two, index)))
        monkeypatch.setattr(two.replicas, "ask", lambda *question: asked.append(question[1]) or ask(*question))
        gateways, targets = (scrape(two, port) for port in ports)
        assert two.scraper.get(f"http://{HOST}:{ports[0]}/admin/status").status_code == 404
    assert not {"status", "metrics"} & set(asked)
    assert labels(targets, "outrider_replica_up") == labels(targets, "vllm:num_requests_waiting", "engine") == names
    assert labels(gateways, "outrider_registry_error", "registry") == [storage.namespace]
    assert not gateways.keys() & targets.keys()

    def without_vllms_gauges(series):
        return {key for key in series if dict(key[1]).get("engine") is None or key[0].endswith(("_total", "_bucket"))}

    assert {name for name, _ in gateways | targets} == {name for name, _ in whole}
    assert without_vllms_gauges(gateways | targets) == without_vllms_gauges(whole)
    counters = [key for key in whole if key[0].endswith("_total")]
    assert [(gateways | targets)[key] for key in counters] == [whole[key] for key in counters]


def test_the_port_outlives_any_replica_and_a_frozen_one_hides_no_other(two, monkeypatch):
    port, (first, second) = reserve_port(), (entry["replica"] for entry in two.statuses("target"))

    def shown():
        with suppress(httpx.TransportError):  # a connection may go to a listener that is closing
            return labels(scrape(two, port), "outrider_replica_up")

    with ExitStack() as leaving, socket.socket(socket.AF_UNIX) as frozen:
        leaving.enter_context(on_node(two, port, as_target(two, 0)))
        with on_node(two, port, as_target(two, 1)):
            leaving.close()
            assert shown() == [second]
            frozen.bind(node_server._name_sockets(HOST, port)[0])
            frozen.listen()
            monkeypatch.setattr(node_server, "_TIMEOUT_S", 0.3)
            with on_node(two, port, as_target(two, 0)):
                wait_until(lambda: shown() == [first, second])
    with pytest.raises(httpx.ConnectError):
        scrape(two, port)


def test_it_answers_while_the_engines_thread_is_held(rig):
    port = reserve_port()
    with on_node(rig, port, as_target(rig, 0)), in_one_step(rig):
        series = parse(httpx.get(f"http://{HOST}:{port}/metrics", timeout=60, trust_env=False))
    assert labels(series, "outrider_device_info", "device") == ["cpu"]


def test_a_registry_that_hangs_is_an_error_and_hides_no_gateway(two, monkeypatch):
    monkeypatch.setattr(node_metrics, "_REGISTRY_TIMEOUT_S", 0.05)
    port, hanging = reserve_port(), SimpleNamespace(is_on=True, status=asyncio.Event().wait)
    with on_node(two, port, as_gateway(two, hanging)):
        series = scrape(two, port)
    assert labels(series, "outrider_replica_up", "role") == ["gateway"]
    assert [value for (name, _), value in series.items() if name == "outrider_registry_error"] == [1]


def test_a_trainer_reports_whichever_holds_the_lease_so_that_no_cluster_misses_it(two, tmp_path):
    port, (ours, theirs) = reserve_port(), (Deployment(Storage(tmp_path, "target", "draft")) for _ in range(2))
    with on_node(two, port, lambda metrics: metrics.serve_trainer(ours)):
        assert scrape(two, port) == {}
        entry = {"role": "trainer", "replica": "holder", "activity": "starved"}
        LeaseHolder().take(theirs.registry(), lambda state: entry)
        series = scrape(two, port)
    assert labels(series, "outrider_replica_up") == ["holder"]
    assert labels(series, "outrider_trainer_activity", "activity") == ["starved"]


def test_clients_that_stay_connected_take_a_bounded_number_of_threads(monkeypatch):
    def is_answered(client):
        with suppress(httpx.TransportError):
            return client.get(f"http://{HOST}:{port}/metrics").is_success

    monkeypatch.setattr(node_server, "_MAX_CONNECTIONS", 2)
    port, limits = reserve_port(), httpx.Limits(keepalive_expiry=None)
    with ExitStack() as stack:
        stack.callback(node_server.NodeServer(HOST, port).stop)
        first, second, third = (
            stack.enter_context(httpx.Client(timeout=60, trust_env=False, limits=limits)) for _ in range(3)
        )
        assert [bool(is_answered(client)) for client in (first, second, third, first)] == [True, True, False, True]
        second.close()
        wait_until(lambda: is_answered(third))


@pytest.mark.full
def test_a_port_that_is_taken_is_reported_and_tried_again(two):
    port = reserve_port()
    with socket.create_server((HOST, port)) as other, on_node(two, port, as_target(two, 0)) as metrics:
        assert f"cannot serve metrics on port {port} of {HOST}" in wait_until(lambda: metrics.error)
        other.close()

        def answers():
            with suppress(httpx.ConnectError):
                return scrape(two, port)

        wait_until(answers)
