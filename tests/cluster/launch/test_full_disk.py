"""A real server outlasts a full state disk, and a pause of its gateway."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, islice

import psutil
import pytest

from tests import tiny
from tests.cluster.disks import SizeLimit, choose_disk
from tests.cluster.server import Server
from tests.learning.rig import LEARNING_RATE, random_prompts
from tests.services import rig

GREEDY = {"temperature": 0, "ignore_eos": True}
NUM_STREAMS, NUM_PROMPTS = 8, 160


def wait_until(condition, timeout=120):
    """Polls less often than usual, since each status request makes every replica work."""
    return rig.wait_until(lambda: condition() or time.sleep(0.25), timeout)


def stream(server, prompt, **options):
    return server.client.completions.create(model=None, prompt=prompt, stream=True, extra_body=GREEDY | options)


def text_of(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks)


def status(server):
    return server.http.get("/admin/status").raise_for_status().json()


def query_log(server):
    return server.replicas().get("target", {}).get("query_log", {})


def errors(server):
    found = status(server)
    parts = [found["learning"], *found["replicas"]]
    parts += [part[key] for part in parts for key in ("query_log", "intake") if part.get(key)]
    return [value for part in parts for key, value in part.items() if key.endswith("error") and value]


def has_trained_since(server, moment, seeds):
    """Whether a job has finished since `moment`. Sends new traffic if the trainer is idle and has read the log."""
    jobs = server.http.get("/admin/jobs").json()["jobs"]
    if any(job["state"] in ("promoted", "rejected") and job["finished"] > moment for job in jobs):
        return True
    log, trainer = query_log(server), server.replicas().get("trainer", {})
    is_read = log.get("queued") == 0 and (trainer.get("intake") or {}).get("added") == log["logged"]
    if is_read and all(job["finished"] for job in jobs):
        text_of(stream(server, random_prompts(NUM_PROMPTS, next(seeds)), max_tokens=16, speculation="off"))
    return False


@contextmanager
def streams(server, expected):
    """Each client starts a stream as its last ends, so that all are under way whenever the disk changes."""
    done, started, finished = threading.Event(), threading.Barrier(len(expected) + 1), []

    def run(prompt):
        for turn in count():
            chunks = stream(server, prompt, max_tokens=200)
            if turn == 0:
                started.wait(60)
            assert text_of(chunks) == expected[prompt]
            finished.append(prompt)
            if done.is_set():
                return

    with ThreadPoolExecutor(len(expected)) as pool:
        clients = [pool.submit(run, prompt) for prompt in expected]
        try:
            started.wait(60)
            yield finished
        finally:
            done.set()
            for client in clients:
                client.result()


@pytest.mark.parametrize("by_limit", [False, pytest.param(True, marks=pytest.mark.full)], ids=["best", "size-limit"])
def test_serving_goes_on_and_learning_resumes_by_itself(tmp_path, target, student, by_limit):
    disk = SizeLimit() if by_limit else choose_disk(tmp_path / "state")
    flags = ["--target", target, "--draft", student, "--dtype", "float32", "--train-learning-rate", LEARNING_RATE]
    flags += ["--train-after", NUM_PROMPTS, "--train-share", 1]  # other tests may leave the machine no idle time
    with Server(tmp_path, *flags, wrapper=disk.wrapper) as server:
        server.wait_until_ready()
        prompts = [f"Story {number}" for number in range(NUM_STREAMS)]
        expected = {prompt: text_of(stream(server, prompt, max_tokens=200, speculation="off")) for prompt in prompts}
        if disk.starts_full:
            wait_until(lambda: "disk is full" in (query_log(server).get("error") or ""))
            wait_until(lambda: "disk is full" in status(server)["learning"]["error"])
            wait_until(lambda: "disk is full" in (status(server)["learning"].get("trainer_error") or ""))
            disk.free(server)
        wait_until(lambda: query_log(server).get("logged") == NUM_STREAMS and "trainer" in server.replicas())
        pids = {role: entry["pid"] for role, entry in server.replicas().items()}

        with streams(server, expected) as finished:
            wait_until(lambda: disk.fill(server) or query_log(server).get("error"))
            finished.clear()
            wait_until(lambda: set(finished) == set(prompts))
            disk.free(server)
            wait_until(lambda: query_log(server).get("error", "no answer") is None)
            finished.clear()
            wait_until(lambda: set(finished) == set(prompts))

        freed, seeds = time.time(), count()
        wait_until(lambda: has_trained_since(server, freed, seeds), timeout=300)
        wait_until(lambda: not errors(server) and query_log(server).get("queued") == 0 and len(server.replicas()) == 3)
        assert query_log(server)["dropped"] == 0
        assert {role: entry["pid"] for role, entry in server.replicas().items()} == pids


@pytest.mark.full
def test_a_stream_outlasts_two_long_pauses_of_its_gateway(tmp_path):
    target = tiny.write_checkpoint(tmp_path / "target", max_position_embeddings=8192)
    with Server(tmp_path, "--target", target, "--dtype", "float32") as server:
        server.wait_until_ready()
        options = {"max_tokens": 4000, "speculation": "off"}
        expected, replicas = text_of(stream(server, "Once", **options)), server.replicas()
        gateway, chunks = psutil.Process(replicas["gateway"]["pid"]), stream(server, "Once", **options)
        text = ""
        for _ in range(2):
            text += text_of(islice(chunks, 5))
            gateway.suspend()
            time.sleep(16)
            gateway.resume()
        assert text + text_of(chunks) == expected
        assert server.replicas()["gateway"]["resumed_requests"] == 0
