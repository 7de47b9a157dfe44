"""`auto` among several drafters that cost time, on a simulated clock."""

from itertools import count

import numpy as np
import pytest

from outrider.speculative.goodput.learning import learn_step
from outrider.tree import ROOT, TokenTree
from tests.engine.speculative.one_request import LOOKUP, ROW, Merged, create_acceptance
from tests.engine.speculative.simulator import CPU, EASY, H100_8B, ORDINARY, Rival, Simulation


def rivals(lost):
    """Heads that are wrong at this share of the positions, and a drafter that costs half a pass."""
    lags = {"medusa": (0.15, 0.15), "mtp": (0.15, 0.05), "eagle": (0.2, 0), "self": (9, 0)}
    return [Rival(name, cost, (lost + lag,) * 4) for name, (cost, lag) in lags.items()]


def warmed_up(machine, others, clients=1, steps=300, **options):
    """Every drafter has had its turn."""
    simulation = Simulation(machine, rivals=others)
    seeds = count(100, clients)
    while simulation.engine.stats()["controller"]["steps"] <= steps:
        simulation.closed_loop(clients, clients, next(seeds), **options)
    return simulation


def draft_seconds(simulation):
    seconds = simulation.engine.stats()["controller"]["seconds"]
    return {name: seconds.get(f"draft_{name}", 0) for name in ("medusa", "mtp", "eagle", "model", "self")}


@pytest.mark.parametrize(
    ("machine", "clients", "topic", "lost"),
    [
        pytest.param(CPU, 1, ORDINARY, 0.02, marks=pytest.mark.full),
        (CPU, 1, ORDINARY, 0.15),
        pytest.param(CPU, 1, ORDINARY, 0.6, marks=pytest.mark.full),
        pytest.param(CPU, 8, ORDINARY, 0.15, marks=pytest.mark.full),
        pytest.param(H100_8B, 1, EASY, 0.15, marks=pytest.mark.full),
        pytest.param(H100_8B, 8, ORDINARY, 0.15, marks=pytest.mark.full),
    ],
)
def test_auto_is_within_3_percent_of_the_best_drafter(machine, clients, topic, lost):
    def seconds(speculation, steps=300):
        options = {"speculation": speculation, "topic": topic}
        simulation = warmed_up(machine, rivals(lost), clients, steps, **options)
        # A batch ends with its slowest request, so a few of them differ by more than 3% through luck.
        return simulation.closed_loop(clients, max(16, 12 * clients), **options)[0]

    # Telling close rivals apart takes about a thousand tests of each.
    assert seconds("auto", 1200 // min(clients, 2)) <= 1.03 * min(
        seconds({"drafter": name}) for name in ("eagle", "model")
    )


def test_drafters_that_do_not_pay_stay_idle():
    simulation = warmed_up(CPU, rivals(0.6))
    before = draft_seconds(simulation)
    seconds, _ = simulation.closed_loop(1, 16)
    spent = {name: total - before[name] for name, total in draft_seconds(simulation).items()}
    assert spent.pop("model") > 0.1 * seconds
    assert sum(spent.values()) < 0.015 * seconds
    assert simulation.engine.stats()["controller"]["fallbacks"]["eagle"]["outbid"] > 400


def test_a_request_that_the_best_drafter_gets_wrong_gets_another_drafter():
    simulation = warmed_up(CPU, [Rival("eagle", 0.1, (1, 0, 1, 1))], topic=EASY)
    fallbacks = simulation.engine.stats()["controller"]["fallbacks"]
    assert fallbacks["model"]["outbid"] > fallbacks.get("eagle", {}).get("outbid", 0)
    _, [output] = simulation.closed_loop(1, 1, max_tokens=128)
    assert output.speculation.accepted > output.speculation.steps


def test_an_assigned_drafter_that_fails_does_not_keep_the_others_out(monkeypatch):
    simulation = warmed_up(CPU, [Rival("eagle", 0.1, (0,) * 4)])
    monkeypatch.setattr(simulation.drafters["eagle"], "submit", lambda *_: 1 / 0)
    _, [output] = simulation.closed_loop(1, 1, max_tokens=128)
    assert simulation.engine.stats()["controller"]["fallbacks"]["eagle"]["failed"] > 10
    assert output.speculation.accepted > output.speculation.steps


def test_another_drafter_stands_in_for_one_that_fails_a_request_in_a_batch(monkeypatch):
    simulation = warmed_up(H100_8B, [Rival("eagle", 0.01, (0,) * 4)], topic=EASY, speculation={"drafter": "eagle"})
    simulation.closed_loop(1, 8, speculation={"drafter": "model"})
    special = simulation.add(0, max_tokens=64)
    for seed in range(1, 8):
        simulation.add(seed, max_tokens=400)
    monkeypatch.setattr(simulation.drafters["eagle"], "serves", lambda job: job.request_id == special)
    monkeypatch.setattr(simulation.drafters["eagle"], "submit", lambda *_: 1 / 0)
    while not (outputs := simulation.finished()):
        pass
    assert outputs[0].request_id == special
    assert simulation.engine.stats()["controller"]["fallbacks"]["eagle"]["failed"] > 5
    assert outputs[0].speculation.accepted > outputs[0].speculation.steps


def test_parallel_heads_are_not_valued_beyond_their_depth():
    def wins(levels):
        simulation = Simulation(H100_8B, rivals=[Rival("medusa", 0.1, (0,) * 4)])
        simulation.controller.drafters["medusa"].parallel_levels = levels
        simulation.closed_loop(1, 16, topic=EASY)
        return simulation.engine.stats()["controller"]["fallbacks"].get("model", {}).get("outbid", 0)

    assert wins(2) < 20 < wins(12)


@pytest.mark.parametrize(("confidence", "is_open"), [(0.93, True), (0.999, False)])
def test_a_doubtful_lookup_leaves_its_place_open_to_a_model(confidence, is_open):
    assert (Merged(TokenTree([5], [ROOT], [confidence])).root_openness() > 0.5) == is_open


@pytest.mark.parametrize(("token", "confidence", "low", "high"), [(6, 0.95, 0, 0.2), (6, 0.05, 0.9, 1), (5, 0.5, 1, 1)])
def test_a_lookups_path_probability_falls_the_surer_a_model_is_of_another_token(token, confidence, low, high):
    lookup = TokenTree([5, 7], [ROOT, 0], [0.7, 0.9])
    before, after = (
        Merged(lookup, model).path_probabilities for model in (None, TokenTree([token], [ROOT], [confidence]))
    )
    assert all(low <= round(new / old, 9) <= high for new, old in zip(after[:2], before, strict=True))


def disputed(acceptance, confidence, model_token):
    """Lookup proposes 5, to which the model gives little or nothing."""
    model = TokenTree([6, model_token], [ROOT, ROOT], [0.3, 0.1])
    return Merged(TokenTree([5], [ROOT], [confidence]), model, acceptance)


def trust(acceptance, probability):
    return acceptance.trusts(LOOKUP, ROW, np.array([[probability]])).item()


@pytest.mark.parametrize(("model_token", "period"), [(5, 5), (5, 3), (7, 50), (7, 3)])
def test_a_disputed_lookups_path_probability_converges_on_how_often_it_is_right(model_token, period):
    acceptance = create_acceptance()
    for step in range(600):
        disputed(acceptance, 0.7, model_token).teach(acceptance, [6 if step % period else 5])
    assert disputed(acceptance, 0.7, model_token).path_probabilities[0] == pytest.approx(1 / period, abs=0.02)
    assert disputed(acceptance, 0.99, model_token).path_probabilities[0] > 0.95  # a long match has a record of its own


def test_a_dispute_beyond_a_rejection_teaches_nothing():
    def trust_after(emitted):
        merged = Merged(TokenTree([5, 7], [ROOT, 0], [0.7, 0.7]), TokenTree([5, 8], [ROOT, 0], [0.9, 0.5]))
        return trust(merged.teach(create_acceptance(), emitted), 0.7)

    assert trust_after([6]) == trust_after([5]) == 1 > trust_after([5, 8])


def test_auto_learns_to_distrust_a_lookup_that_the_model_keeps_correcting():
    assert trust(warmed_up(CPU, [], prompt_length=1000, steps=600).controller.acceptance, 0.1) < 0.9


def test_a_drafter_probed_beside_the_assigned_one_is_scored_but_not_verified(monkeypatch):
    simulation = warmed_up(CPU, [Rival("eagle", 0.2, (0.9,) * 4)])
    numbers, probed = simulation.controller.numbers, []

    def check(controller, policy, times, nodes, counts):
        if {"model", "eagle"} <= times.drafting.keys() and policy.has_probe:
            is_eagles = nodes.drafters == numbers["eagle"]
            probed.append(is_eagles.any() and not nodes.is_verified[is_eagles].any())
        learn_step(controller, policy, times, nodes, counts)

    monkeypatch.setattr("outrider.speculative.commit.learn_step", check)
    before = simulation.engine.stats()["controller"]["acceptance"]["eagle"]
    simulation.closed_loop(1, 16)
    assert len(probed) > 20
    assert all(probed)
    assert simulation.engine.stats()["controller"]["acceptance"]["eagle"] != before


def test_requests_that_do_not_speculate_earn_no_probes():
    def probes(steps_of_others):
        simulation = warmed_up(CPU, rivals(0.6))
        before = simulation.engine.stats()["controller"]["probes"]
        for seed in range(10):
            simulation.closed_loop(1, 1, max_tokens=steps_of_others, speculation="off")
            simulation.closed_loop(1, 1, seed, max_tokens=16)
        return simulation.engine.stats()["controller"]["probes"] - before

    assert probes(300) <= probes(1) + 1
