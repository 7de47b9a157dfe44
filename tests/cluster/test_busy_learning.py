"""Learning on a real server that is never idle."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.cluster.server import Server
from tests.learning.rig import random_prompts
from tests.services.rig import wait_until

NUM_CLIENTS = 4


@pytest.mark.full
def test_a_draft_is_promoted_under_unbroken_load_with_default_flags(tmp_path, target, student):
    """It takes minutes: each second of the job's work needs 20 on the clock."""
    done, was_stopped = threading.Event(), []

    def send(client):
        for seed in itertools.count(client, NUM_CLIENTS):
            if done.is_set():
                return
            # The lengths differ, so that the clients' requests do not all end in one step and leave a gap.
            [prompt], length = random_prompts(1, seed), 48 + seed % 31
            body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
            server.http.post("/v1/completions", json=body).raise_for_status()

    def has_swapped():
        replicas = server.replicas()
        if pid := replicas.get("trainer", {}).get("worker_pid"):
            with suppress(psutil.NoSuchProcess):
                was_stopped.append(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        return replicas["target"]["draft_version"] != "base"

    with Server(tmp_path, "--target", target, "--draft", student) as server, ThreadPoolExecutor(NUM_CLIENTS) as pool:
        server.wait_until_ready()
        assert "up to 5% of busy time" in server.output
        clients = [pool.submit(send, client) for client in range(NUM_CLIENTS)]
        try:
            wait_until(lambda: any(client.done() for client in clients) or has_swapped(), timeout=1800)
        finally:
            done.set()
        for client in clients:
            client.result()
        learning = server.http.get("/admin/status").json()["learning"]
        assert has_swapped() and learning["job_outcomes"]["promoted"] >= 1
        assert 0 < server.replicas()["trainer"]["busy_share"] <= 0.05
    assert sum(was_stopped) > len(was_stopped) / 2, "the load left the job idle time"
