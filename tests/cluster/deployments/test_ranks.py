"""`--tensor-parallel`, on real Ray and gloo."""

import psutil

from outrider import Engine, SamplingParams
from tests.cluster.server import Server
from tests.services.rig import wait_until

BODY = {"max_tokens": 60, "seed": 2, "ignore_eos": True}


def other_ranks(server):
    target = server.replicas().get("target", {}).get("pid")
    with_torch = [p for p in server.processes() if any("libtorch" in area.path for area in p.memory_maps())]
    return [process for process in with_torch if process.pid != target]


def test_two_ranks_match_one_and_the_loss_of_either_restarts_both(tmp_path, target, noisy_draft):
    [expected] = Engine(target, dtype="float32", kv_cache_gb=0.05).generate("Once", SamplingParams(**BODY))
    flags = ["--target", target, "--draft", noisy_draft, "--dtype", "float32", "--no-learn", "--failover-seconds", 300]
    with Server(tmp_path, *flags, "--tensor-parallel", 2) as server:
        server.wait_until_ready()

        def check_reply():
            body = BODY | {"prompt": "Once", "speculation": {"tree": [3, 2]}}
            reply = server.http.post("/v1/completions", json=body, timeout=300).json()
            assert reply["choices"][0]["text"] == expected.text
            assert reply["speculation"]["accepted"] > 10

        check_reply()
        first = server.replicas()["target"]
        assert first["tensor_parallel"] == 2
        [rank] = other_ranks(server)
        rank.kill()
        check_reply()
        assert not psutil.pid_exists(first["pid"])

        [rank] = other_ranks(server)
        psutil.Process(server.replicas()["target"]["pid"]).kill()
        wait_until(lambda: not rank.is_running())
