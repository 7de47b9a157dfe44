"""Starting, failing to start, and stopping."""

import signal
import socket
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.cluster.server import Server
from tests.ports import reserve_port
from tests.services.api.rig import wait_until


def run_folder(server):
    [driver] = psutil.Process(server.process.pid).children()
    return Path(driver.cwd())


def test_two_servers_share_a_machine_and_a_state_folder_and_each_stops_alone(tmp_path, target):
    port, keys = reserve_port(), tmp_path / "keys.yaml"
    keys.write_text("team: old-key")
    with (
        Server(tmp_path, "--target", target, "--port", port, "--api-key", "secret", "--keys-file", keys) as first,
        Server(tmp_path, "--target", target, OUTRIDER_KERNELS="torch") as second,
    ):
        statuses = []

        def first_is_healthy():
            with suppress(httpx.TransportError):
                statuses.append(httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code)
            return 200 in statuses

        first.wait_for("Starting Ray")
        assert f"port {port}" in Server(tmp_path, "--target", target, "--port", port).error_line()
        wait_until(first_is_healthy, timeout=180)
        assert set(statuses[:-1]) == {503}

        first.wait_until_ready(api_key="secret")
        second.wait_until_ready()
        assert "secret" not in first.output
        assert second.replicas()["target"]["backend"] == "torch"
        assert first.client.completions.create(model=str(target), prompt="a").speculation["draft_version"] is None
        with pytest.raises(openai.AuthenticationError):
            first.client.with_options(api_key="wrong").models.list()

        def status_with(key):
            return first.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code

        assert status_with("old-key") == 200
        keys.write_text("team: new-key")
        wait_until(lambda: status_with("new-key") == 200)
        assert (status_with("old-key"), status_with("secret")) == (401, 200)

        folders = run_folder(first), run_folder(second)
        assert len(first.processes()) > 5
        first.press_ctrl_c()
        assert first.process.wait(60) == 0
        assert (first.processes(), folders[0].exists()) == ([], False)
        assert second.client.completions.create(model=str(target), prompt="a").usage.completion_tokens > 0

        second.process.kill()
        wait_until(lambda: second.processes() == [])
        assert not folders[1].exists()


@pytest.mark.parametrize(
    ("stop_signal", "num_processes"), [(signal.SIGINT, 2), (signal.SIGKILL, 3), (signal.SIGTERM, 9)]
)
def test_a_signal_during_start_up_leaves_nothing(tmp_path, target, stop_signal, num_processes):
    with Server(tmp_path, "--target", target) as server:
        server.wait_for("Starting Ray")
        wait_until(lambda: len(server.processes()) >= num_processes)
        folder = run_folder(server)
        server.process.send_signal(stop_signal)
        if stop_signal == signal.SIGKILL:
            wait_until(lambda: server.processes() == [])
        else:
            assert server.process.wait(60) == 0
        assert (server.processes(), folder.exists()) == ([], False)
        assert "ready" not in server.output
        assert "Traceback" not in server.output


def test_errors_that_need_no_ray_are_one_line_and_nothing_else(tmp_path, target):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        cases = {
            "no/such/model": ["--target", "no/such/model"],
            "no/such/draft": ["--draft", "no/such/draft"],
            "is in use": ["--port", busy.getsockname()[1]],
            "--dtype should be": ["--dtype", "int3"],
            "state folder": ["--state-dir", tmp_path / "file"],
        }
        for expected, flags in cases.items():
            with Server(tmp_path, "--target", target, *flags) as server:
                assert expected in server.error_line()
                assert len(server.output.splitlines()) == 1


def test_too_little_memory_is_one_line(tmp_path, target):
    with Server(tmp_path, "--target", target, "--kv-cache-gb", 1_000_000) as server:
        assert "memory" in server.error_line()
        assert "logs:" not in server.error_line()
