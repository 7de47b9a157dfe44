"""What the servers receive."""

import threading
import time
from itertools import groupby

import pytest

from tests.services.tools.bench.mock_server import prompt_of, reply

ISOLATION = {"cache_salt", "store", "cache_prompt"}


def test_arms_take_turns_on_the_same_rows_in_rotating_order(bench, serve):
    server = serve()
    assert bench(server.url, "--speculation", "off,4,auto", "--limit", 3, "--skip", 5).exit_code == 0
    assert [body["speculation"] for body in server.measured] == ["off", 4, "auto", 4, "auto", "off", "auto", "off", 4]
    assert [prompt_of(body) for body in server.measured] == ["row 5"] * 3 + ["row 6"] * 3 + ["row 7"] * 3
    warm_ups = [body for _, body in server.posts[:3]]
    assert [body["speculation"] for body in warm_ups if body not in server.measured] == ["off", 4, "auto"]


def test_the_base_arm_asks_for_the_base_version(bench, serve):
    server = serve()
    assert bench(server.url, "--speculation", "base,auto", "--limit", 1).exit_code == 0
    assert [body["speculation"] for body in server.measured] == [{"version": "base"}, "auto"]


def test_no_two_turns_share_a_salt_even_across_runs(bench, serve):
    server = serve()
    for _ in range(2):
        bench(server.url, "--speculation", "off,4", "--concurrency", 2, "--rounds", 2)
    salts = [body["cache_salt"] for _, body in server.posts]
    assert [len(list(turn)) for _, turn in groupby(salts)] == [1, 1, 4, 4, 4, 4] * 2
    assert len(set(salts)) == 12


def test_a_repeated_row_gets_a_new_salt_and_a_warning(bench, serve):
    server = serve()
    result = bench(server.url, "--limit", 1, "--concurrency", 2)
    assert len({body["cache_salt"] for body in server.measured}) == len(server.measured) == 4
    assert "rows repeat" in result.stderr


@pytest.mark.parametrize(
    ("owned_by", "fields"),
    [
        ("outrider", {"cache_salt", "store"}),
        ("vllm", {"cache_salt", "store"}),
        ("llamacpp", {"cache_prompt"}),
        ("someone", ISOLATION),
    ],
)
def test_each_server_gets_the_isolation_fields_that_it_knows(bench, serve, owned_by, fields):
    server = serve(owned_by=owned_by)
    result = bench(server.url, "--limit", 1)
    (body,) = server.measured
    assert body.keys() & ISOLATION == fields
    assert all(body[name] is False for name in fields - {"cache_salt"})
    assert ("cannot assure" in result.stderr) == (owned_by == "someone")


def test_an_unknown_server_that_refuses_isolation_is_measured_with_a_warning(bench, serve):
    server = serve(owned_by="someone", respond=lambda body: (400, "no") if body.keys() & ISOLATION else reply(body))
    result = bench(server.url, "--limit", 1)
    assert result.exit_code == 0
    assert result.report["arms"][0]["isolation"] == []
    assert "cannot assure" in result.report["warnings"][0]


@pytest.mark.parametrize(("cold_prompt", "cached", "warns"), [("row 0", 3, False), (None, 6, True)])
def test_a_turn_that_never_met_a_cold_cache_is_reported(bench, serve, cold_prompt, cached, warns):
    server = serve(respond=lambda body: reply(body, cached=0 if prompt_of(body) == cold_prompt else 3))
    result = bench(server.url, "--rounds", 1, "--per-client", 2)
    assert result.report["results"][0]["figures"]["default"]["cached_tokens"] == cached
    assert ("caches were not kept apart" in result.stderr) == warns


def test_a_row_overrides_options_and_an_arm_overrides_rows(bench, serve, workload):
    workload.write_text('{"prompt": "row 0", "max_tokens": 9, "top_k": 1, "store": true, "cache_salt": "mine"}')
    server = serve()
    arms = ["--arm", "plain", "--arm", 'own,model=other,body={"top_k": 2, "stop": ["a,}"], "store": true}']
    result = bench(f"{server.url}/v1/", "--limit", 1, "--max-tokens", 5, "--temperature", 0.7, "--seed", 3, *arms)
    plain, own = server.measured
    assert {path for path, _ in server.posts} == {"/v1/completions"}
    assert (plain["model"], plain["max_tokens"], plain["top_k"], plain["store"]) == ("tiny", 9, 1, False)
    assert (own["model"], own["top_k"], own["stop"], own["store"]) == ("other", 2, ["a,}"], True)
    assert plain["seed"] == own["seed"] == 3
    assert plain["cache_salt"] != "mine"
    assert "arm own: its body sets store" in result.stderr


def test_a_key_reaches_only_its_own_server_and_no_output(bench, serve):
    main, peer, locked = serve(key="secret-a"), serve(), serve(key="secret-b")
    arms = ["main", f"same,url={main.url}/v1", f"peer,url={peer.url}", f"locked,url={locked.url},key=secret-b"]
    result = bench(main.url, "--limit", 1, *(f"--arm={arm}" for arm in arms), key="secret-a")
    assert result.exit_code == 0
    assert (peer.authorizations, locked.authorizations) == ({None}, {"Bearer secret-b"})
    assert "secret" not in result.output + str(result.report)


def test_the_closed_loop_keeps_exactly_its_clients_of_one_arm_in_flight(bench, serve):
    barrier, in_flight, seen = threading.Barrier(3, timeout=20), [], []

    def respond(body):
        if prompt_of(body).startswith("row "):
            in_flight.append(body["speculation"])
            seen.append(list(in_flight))
            barrier.wait()
            time.sleep(0.01)
            in_flight.pop()
        return reply(body)

    result = bench(serve(respond=respond).url, "--speculation", "off,4", "--concurrency", 3, "--rounds", 2)
    assert result.exit_code == 0
    assert max(map(len, seen)) == 3
    assert all(len(set(arms)) == 1 for arms in seen)


def test_poisson_arrivals_are_the_same_for_each_arm_and_wait_for_no_reply(bench, serve):
    barrier = threading.Barrier(2, timeout=20)

    def respond(body):
        if prompt_of(body) in ("row 0", "row 1"):
            barrier.wait()
        return reply(body)

    options = ["--speculation", "off,4", "--rate", "40,100,40", "--duration", 0.1, "--rounds", 1]
    result = bench(serve(respond=respond).url, *options)
    assert result.exit_code == 0
    samples = result.report["samples"]
    off, four = ([sample["arrival_s"] for sample in samples if sample["arm"] == arm] for arm in ("off", "4"))
    assert len(off) > 5 and off == pytest.approx(four, abs=1e-6)
    assert [row["load"]["rate"] for row in result.report["results"]] == [40, 100, 40, None]
