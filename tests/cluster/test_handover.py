"""Two clusters' proxies on real sockets, and a third socket that stands in for KubeRay's Service."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import pytest
import trustme
import uvicorn
from starlette.responses import JSONResponse

from outrider_cluster.handover import Handover
from tests.ports import reserve_port

HEALTHY, NO_TARGET = JSONResponse({"status": "ok"}), JSONResponse({}, 503)


@asynccontextmanager
async def listening(app, port=0, **options):
    config = uvicorn.Config(app, interface="asgi3", http="h11", ws="none", lifespan="off", log_config=None, **options)
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", port))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    serving = asyncio.create_task(server.serve([listener]))
    try:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        await serving


def proxy(cluster, port, app=HEALTHY, **options):
    return Handover(app, cluster, f"127.0.0.1:{port}", **{"period_seconds": 0, "timeout_seconds": 30} | options)


async def is_ready(pod):
    return (await pod.get("/health?active")).is_success


def test_only_the_active_clusters_gateway_is_ready_and_the_other_sends_its_clients_away():
    port = reserve_port()
    old, new = proxy("old", port), proxy("new", port)

    async def run():
        async def service(scope, receive, send):
            await active(scope, receive, send)

        async with listening(old) as old_pod, listening(new) as new_pod:
            assert await is_ready(old_pod)  # KubeRay makes its Service only once the trainer runs too
            async with listening(service, port):
                active = old
                assert (await is_ready(old_pod), await is_ready(new_pod)) == (True, False)
                assert "connection" not in (await old_pod.get("/v1/models")).headers
                active = new
                assert (await is_ready(old_pod), await is_ready(new_pod)) == (False, True)
                assert "connection" not in (await new_pod.get("/v1/models")).headers
                for path in "/v1/models", "/health":
                    late = await old_pod.get(path)
                    assert (late.status_code, late.headers["connection"]) == (200, "close")
                active = proxy("new", port, NO_TARGET)
                assert await is_ready(old_pod)

    asyncio.run(run())


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_cluster_that_does_not_name_itself_is_another(has_tls, tmp_path):
    port, options = reserve_port(), {"ssl_certfile": tmp_path / "tls.pem"} if has_tls else {}
    trustme.CA().issue_cert("llm.example").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")

    async def run():
        async with listening(HEALTHY, port, **options), listening(proxy("new", port)) as pod:
            assert not await is_ready(pod)

    asyncio.run(run())


def test_the_active_clusters_gateway_still_needs_a_target():
    async def run():
        async with listening(proxy("only", reserve_port(), NO_TARGET)) as pod:
            assert not await is_ready(pod)

    asyncio.run(run())


@pytest.mark.parametrize(("patience", "takes_over"), [(3600, False), (0, True)])
def test_a_gateway_stands_by_only_so_long_for_a_cluster_that_has_fallen_silent(patience, takes_over):
    port, answers = reserve_port(), [HEALTHY]

    async def service(scope, receive, send):
        if answers:
            await answers.pop()(scope, receive, send)
        while (await receive())["type"] != "http.disconnect":
            pass

    async def run():
        waiting = proxy("new", port, patience_seconds=patience)
        async with listening(service, port), listening(waiting) as pod:
            assert not await is_ready(pod)
            waiting._timeout_seconds = 0.05
            assert await is_ready(pod) == takes_over

    asyncio.run(run())


def test_a_silent_service_fails_no_probe_and_is_asked_at_most_once_a_period():
    async def run(silent):
        port = silent.getsockname()[1]
        async with listening(proxy("only", port, period_seconds=3600, timeout_seconds=0.5)) as pod:
            assert [await is_ready(pod) for _ in range(3)] == [True] * 3

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(run(silent))
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            for _ in range(2):
                silent.accept()[0].close()
