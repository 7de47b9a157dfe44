"""One running server, on real Ray."""

import ipaddress
import json
import os
import select
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from outrider import Engine, SamplingParams
from tests.cluster.server import ADMIN_KEY, MAX_REQUESTS
from tests.services.rig import wait_until
from tests.services.sockets import read_status, start_request
from tests.tools import shell_environment

ENDLESS = {"prompt": "Once", "max_tokens": None, "ignore_eos": True}


def replicas(server):
    return server.replicas(Authorization=f"Bearer {ADMIN_KEY}")


def num_in_engine(server):
    target = replicas(server)["target"]
    return target["running"] + target["waiting"]


def complete(server, model, **options):
    return server.client.completions.create(model=str(model), prompt="Once", temperature=0, **options)


def test_the_openai_client_gets_the_engines_own_text(server, model):
    engine = Engine(model, dtype="float32", kv_cache_gb=0.05, threads=1)
    engine.add_request([*b"Once"], SamplingParams(max_tokens=16, temperature=0))
    expected = ""
    while engine.has_work:
        expected += "".join(output.text for output in engine.step())
    reply = complete(server, model, extra_body={"speculation": 3})
    assert reply.choices[0].text == expected != ""
    assert reply.speculation["accepted"] > 0
    assert "".join(chunk.choices[0].text for chunk in complete(server, model, stream=True)) == expected
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        complete(server, model, stream=True, logit_bias={"9999": 1})


def test_the_models_own_sampling_defaults_fill_what_a_request_omits(server, model):
    def texts(**options):
        body = {"prompt": "Once", "ignore_eos": True} | options
        return {server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] for _ in range(3)}

    assert texts() == texts(temperature=0)
    assert len(texts(top_k=0)) > 1


def test_the_printed_request_works_when_pasted(server):
    command = server.output.partition("Try:")[2]
    result = subprocess.run(command, shell=True, env=shell_environment(), capture_output=True, check=True)
    assert b'"chat.completion"' in result.stdout


def test_the_template_and_origins_reach_the_gateway(server):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    response = server.http.post("/tokenize", json=body, headers={"Origin": "https://app.example"})
    assert bytes(response.json()["tokens"]) == b"Q: Hi"
    assert response.headers["access-control-allow-origin"] == "https://app.example"


def test_a_reply_may_be_larger_than_serves_usual_limit(server):
    body = {"prompt": "a" * 1000, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 12}
    response = server.http.post("/v1/completions", json=body)
    assert len(response.content) > 6 << 20
    assert len(response.json()["choices"]) == 12


def test_status_names_the_replicas(server):
    gateway, target = replicas(server)["gateway"], replicas(server)["target"]
    assert {gateway["pid"], target["pid"]} <= {process.pid for process in server.processes()}
    assert gateway["pid"] != target["pid"]
    assert gateway["node"] == target["node"]
    assert (gateway["max_requests"], target["draft_version"]) == (MAX_REQUESTS, "base")
    assert server.http.get("/admin/status").status_code == 401


def test_every_process_listens_on_loopback_alone(server):
    beyond_loopback = [
        process.pid
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
        and not ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback
    ]
    assert beyond_loopback == []


def test_other_sites_get_nothing_but_an_allowed_host_is_answered(server):
    for path in ("/v1/models", "/health", "/-/routes", "/-/healthz"):
        for headers in ({"Host": "other.example"}, {"Origin": "https://other.example"}):
            assert server.http.get(path, headers=headers).status_code == 403
    assert server.http.get("/v1/models", headers={"Host": "llm.example"}).status_code == 200


def test_ray_runs_in_a_private_home_with_a_token(server):
    environment = psutil.Process(replicas(server)["target"]["pid"]).environ()
    home = Path(environment["HOME"])
    assert (environment["RAY_AUTH_MODE"], environment["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
    assert (home / ".ray" / "auth_token").read_text()
    assert (home / "ray_bootstrap_config.yaml").exists()
    assert [folder.stat().st_mode & 0o777 for folder in (home, server.state_dir)] == [0o700, 0o700]
    assert not (server.state_dir.parent / "home" / ".ray").exists()


def test_the_key_stays_in_the_launcher(server):
    children = [process for process in server.processes() if process.pid != server.process.pid]
    home = Path(children[0].environ()["HOME"])
    files = [file for folder in (home, server.state_dir) for file in folder.rglob("*") if file.is_file()]
    texts = [server.output, *(file.read_text(errors="replace") for file in files)]
    texts += [str([process.cmdline(), process.environ()]) for process in children]
    assert not any(ADMIN_KEY in text for text in texts)
    assert not any("caller_proof" in text for text in texts)  # no log has a replica's metadata, with its secrets


@pytest.mark.skipif(not psutil.LINUX, reason="reads memory maps")
def test_only_the_target_loads_torch(server):
    with_torch = [p.pid for p in server.processes() if any("libtorch" in area.path for area in p.memory_maps())]
    assert with_torch == [replicas(server)["target"]["pid"]]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux forks")
def test_rays_workers_are_forks_of_the_driver(server):
    """Without the fork server they would still start, but seconds later."""
    [driver] = psutil.Process(server.process.pid).children()
    [fork_server] = [child for child in driver.children() if child.cmdline() == driver.cmdline()]
    workers = {process.pid for process in server.processes() if process.cmdline()[0].startswith("ray::Serve")}
    assert {replicas(server)[role]["pid"] for role in ("gateway", "target")} < workers
    assert workers <= {child.pid for child in fork_server.children()}


def test_200_clients_leave_at_once_and_only_their_work_stops(server):
    idle = replicas(server)["target"]
    with start_request(server.url, ENDLESS | {"stream": True}):
        leaving = [start_request(server.url, ENDLESS | {"stream": index % 2 == 0}) for index in range(200)]
        wait_until(lambda: num_in_engine(server) == 201)
        for connection in leaving:
            connection.close()
        wait_until(lambda: num_in_engine(server) == 1)
        assert replicas(server)["gateway"]["requests"] == 1
    wait_until(lambda: num_in_engine(server) == 0)
    assert replicas(server)["target"]["free_blocks"] == idle["free_blocks"]


def test_a_burst_gets_429s_and_restarts_nothing(server):
    pids = [replica["pid"] for replica in replicas(server).values()]
    # One request takes all places but two, so that ten times the rest is a small number.
    with start_request(server.url, ENDLESS | {"prompt": ["a"] * (MAX_REQUESTS - 2)}):
        wait_until(lambda: num_in_engine(server) == MAX_REQUESTS - 2)
        burst = [start_request(server.url, ENDLESS) for _ in range(20)]
        answered = wait_until(lambda: len(ready := select.select(burst, [], [], 0)[0]) == 18 and ready)
        assert {read_status(connection) for connection in answered} == {429}
        assert server.http.get("/health").status_code == 200
        for connection in burst:
            connection.close()
    wait_until(lambda: num_in_engine(server) == 0)
    assert [replica["pid"] for replica in replicas(server).values()] == pids


def test_the_requests_of_a_killed_target_go_on_when_it_is_back(server, model):
    body = {"prompt": "Once", "max_tokens": 1500, "ignore_eos": True, "seed": 1}
    expected = server.http.post("/v1/completions", json=body).json()
    with ThreadPoolExecutor(1) as pool:
        interrupted = pool.submit(server.http.post, "/v1/completions", json=body)
        os.kill(wait_until(lambda: (target := replicas(server)["target"])["running"] and target)["pid"], signal.SIGKILL)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert interrupted.result().json()["choices"] == expected["choices"]
    assert replicas(server)["gateway"]["resumed_requests"] == 1
    wait_until(lambda: replicas(server)["target"]["shared_replies"]["loaded_tokens"] >= 1500)  # from the trainer


def test_each_request_leaves_one_json_line_with_its_id_and_no_text(server, model):
    reply = server.client.completions.create(model=str(model), prompt="A secret plan", max_tokens=3)

    def lines():
        return [line for file in server.state_dir.glob("logs/*/*.log") for line in file.read_text().splitlines()]

    [line] = wait_until(lambda: [line for line in lines() if reply.id in line])
    expected = {"status": 200, "tenant": "default", "request_id": reply._request_id}
    assert json.loads(line).items() >= (expected | {"completion_tokens": reply.usage.completion_tokens}).items()
    assert not any("secret plan" in line for line in lines())


@pytest.mark.stops_server
def test_a_signal_lets_requests_finish_and_a_second_one_does_not(server):
    folder = server.run_folder()
    with start_request(server.url, ENDLESS), ThreadPoolExecutor(1) as pool:
        finishing = pool.submit(server.http.post, "/v1/completions", json=ENDLESS | {"max_tokens": 1500})
        wait_until(lambda: num_in_engine(server) == 2)
        server.press_ctrl_c()
        server.wait_for("Stopping")
        assert not finishing.done()
        assert server.http.post("/v1/completions", json=ENDLESS).status_code == 503
        assert finishing.result().json()["usage"]["completion_tokens"] == 1500
        assert server.process.poll() is None
        server.press_ctrl_c()
        assert server.process.wait(60) == 0
    assert (server.processes(), folder.exists()) == ([], False)
