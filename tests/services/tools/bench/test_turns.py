"""A server that has just replied may still be polling, so another server's turn must not begin at once."""

from outrider_services.tools.bench.settings import Settings
from tests.services.tools.bench.mock_server import prompt_of, reply
from tests.sleeps import skip_sleeps

VLLM_POLLS_FOR_S = 1


def test_a_pause_comes_before_each_turn_on_another_server_and_before_no_other(bench, serve, monkeypatch):
    events = []

    def serve_as(name):
        return serve(respond=lambda body: events.append(name if "row" in prompt_of(body) else "warm-up") or reply(body))

    skip_sleeps(monkeypatch, lambda seconds: events.extend(["pause"] * (seconds == 77)))
    arms = "--arm", "one", "--arm", "two", "--arm", f"three,url={serve_as('peer').url}"
    assert bench(serve_as("own").url, *arms, "--limit", 4, "--pause", 77).exit_code == 0
    rounds = [
        "pause own own pause peer",
        "pause own pause peer pause own",
        "pause peer pause own own",
        "own own pause peer",
    ]
    assert events == ["warm-up"] * 3 + " ".join(rounds).split()
    assert Settings().pause > VLLM_POLLS_FOR_S
