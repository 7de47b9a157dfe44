"""The fork server, with a script in place of Ray's worker."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from outrider_cluster.launch.local import fork_server
from tests.services.rig import wait_until

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux forks")

DRIVER = """
import os, sys
from pathlib import Path
from outrider_cluster.launch.local import fork_server
sys.origin = "fork"
fork_server.start(Path(sys.argv[1]), lambda: exec(sys.argv[2]))
print(flush=True)
sys.stdin.read()
"""
WORKER = """
import json, os, signal, sys
facts = {
    "origin": getattr(sys, "origin", "new process"),
    "arguments": sys.argv[2:],
    "variables": [os.environ.get(name) for name in ("OF_THE_DRIVER", "OF_THE_RAYLET")],
    "leads_group": os.getpgid(0) == os.getpid(),
    "sees_children_end": signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL,
    "pid": os.getpid(),
}
with open(sys.argv[1] + ".new", "w") as file:
    json.dump(facts, file)
os.rename(file.name, sys.argv[1])
"""
PREPARED = f"--serialized-runtime-env-context={json.dumps(fork_server.PREPARED)}"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # a socket's path must be short
        Path(name, "default_worker.py").write_text(WORKER)
        yield Path(name)


@contextmanager
def serving(folder, prepare="sys.origin = 'prepared'"):
    command, environment = [sys.executable, "-c", DRIVER, folder, prepare], os.environ | {"OF_THE_DRIVER": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as driver:
        driver.stdout.readline()
        [server] = psutil.Process(driver.pid).children()
        try:
            yield server
        finally:
            for process in psutil.Process(driver.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def start_worker(folder, *arguments):
    (output := folder / "facts").unlink(missing_ok=True)
    command = [*fork_server.command_prefix(folder), sys.executable, folder / "default_worker.py", output, *arguments]
    subprocess.run(command, env=os.environ | {"OF_THE_RAYLET": "1"}, check=True, timeout=60)
    wait_until(output.exists)
    return json.loads(output.read_text())


def test_a_fork_runs_the_raylets_command_in_the_raylets_environment_and_is_reaped(folder):
    with serving(folder):
        facts = start_worker(folder, "--language=PYTHON", "--name=a b")
        pid = facts.pop("pid")
        assert facts == {
            "origin": "fork",
            "arguments": ["--name=a b"],
            "variables": [None, "1"],
            "leads_group": True,
            "sees_children_end": True,
        }
        wait_until(lambda: not psutil.pid_exists(pid))


def test_the_prepared_worker_goes_once_to_whoever_asks_for_it(folder):
    other = '--serialized-runtime-env-context={"env_vars": {"A": "1"}}'
    with serving(folder):
        origins = [start_worker(folder, *flags)["origin"] for flags in ([], [other], [PREPARED], [PREPARED])]
    assert origins == ["fork", "new process", "prepared", "fork"]


@pytest.mark.parametrize("prepare", ["raise ValueError", "os._exit(1)"])
def test_a_worker_starts_although_preparing_it_failed(folder, prepare):
    with serving(folder, prepare):
        assert start_worker(folder, PREPARED)["origin"] == "fork"


def test_the_server_and_the_waiting_worker_end_with_a_killed_driver(folder):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    with serving(folder) as server:
        [waiting] = wait_until(server.children)
        server.parent().kill()
        wait_until(lambda: is_gone(server) and is_gone(waiting))


def test_a_worker_starts_without_the_server(folder):
    assert start_worker(folder)["origin"] == "new process"
    with serving(folder) as server:
        assert start_worker(folder, PREPARED)["origin"] == "prepared"
        server.send_signal(signal.SIGKILL)
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)
        assert start_worker(folder)["origin"] == "new process"
