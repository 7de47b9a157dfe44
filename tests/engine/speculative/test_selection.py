"""`auto` among several drafters that cost time, on a simulated clock."""

from itertools import count

import pytest

from outrider.speculative.goodput.acceptance import Acceptance, Calibration
from outrider.speculative.goodput.candidates import CandidateTree
from outrider.tree import ROOT, TokenTree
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
        (H100_8B, 8, ORDINARY, 0.15),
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
    assert fallbacks["model"]["outbid"] > fallbacks["eagle"].get("outbid", 0)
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


@pytest.mark.parametrize(("confidence", "is_modelled", "is_open"), [(0.93, 0, 1), (0.999, 0, 0), (0.7, 1, 0)])
def test_a_doubtful_lookup_leaves_its_place_open_to_a_model(confidence, is_modelled, is_open):
    candidate = CandidateTree(10, 10, {"first": Acceptance(Calibration())})
    candidate.merge("first", TokenTree([5], [ROOT], [confidence]), 0.01, is_modelled=is_modelled)
    assert (candidate.open_probability > 0.5) == is_open


@pytest.mark.parametrize(("token", "confidence", "low", "high"), [(6, 0.95, 0, 0.2), (6, 0.05, 0.9, 1), (5, 0.5, 1, 1)])
def test_a_lookups_path_probability_falls_the_surer_a_model_is_of_another_token(token, confidence, low, high):
    candidate = CandidateTree(10, 10, {name: Acceptance(Calibration()) for name in ("lookup", "model")})
    candidate.merge("lookup", TokenTree([5, 7], [ROOT, 0], [0.7, 0.9]), 0.01, is_modelled=False)
    before = list(candidate.path_probabilities)
    candidate.merge("model", TokenTree([token], [ROOT], [confidence]), 0.01)
    assert all(low <= new / old <= high for new, old in zip(candidate.path_probabilities[:2], before, strict=True))


def disputed(calibration, confidence, model_token):
    """Lookup proposes 5, to which the model gives little or nothing."""
    candidate = CandidateTree(10, 10, {"lookup": Acceptance(calibration), "model": Acceptance(Calibration())})
    candidate.merge("lookup", TokenTree([5], [ROOT], [confidence]), 0.01, is_modelled=False)
    candidate.merge("model", TokenTree([6, model_token], [ROOT, ROOT], [0.3, 0.1]), 0.01)
    return candidate


@pytest.mark.parametrize(("model_token", "period"), [(5, 5), (5, 3), (7, 50), (7, 3)])
def test_a_disputed_lookups_path_probability_converges_on_how_often_it_is_right(model_token, period):
    calibration = Calibration()
    for step in range(600):
        disputed(calibration, 0.7, model_token).settle_disputes([6 if step % period else 5])
    assert disputed(calibration, 0.7, model_token).path_probabilities[0] == pytest.approx(1 / period, abs=0.02)
    assert disputed(calibration, 0.99, model_token).path_probabilities[0] > 0.95  # a long match has a record of its own


def test_a_dispute_beyond_a_rejection_teaches_nothing():
    def trust_after(emitted):
        candidate = CandidateTree(10, 10, {name: Acceptance(Calibration()) for name in ("lookup", "model")})
        candidate.merge("lookup", TokenTree([5, 7], [ROOT, 0], [0.7, 0.7]), 0.01, is_modelled=False)
        candidate.merge("model", TokenTree([5, 8], [ROOT, 0], [0.9, 0.5]), 0.01)
        candidate.settle_disputes(emitted)
        return candidate.acceptance["lookup"].trust(0.7)

    assert trust_after([6]) == trust_after([5]) == 1 > trust_after([5, 8])


def test_auto_learns_to_distrust_a_lookup_that_the_model_keeps_correcting():
    simulation = warmed_up(CPU, [], prompt_length=1000, steps=600)
    request_id = simulation.add(0)
    assert simulation.controller._acceptance[request_id]["lookup"].trust(0.1) < 0.9


def test_a_drafter_probed_beside_the_assigned_one_is_scored_but_not_verified(monkeypatch):
    simulation = warmed_up(CPU, [Rival("eagle", 0.2, (0.9,) * 4)])
    learn, probed = simulation.controller.learn_acceptance, []

    def check(budget, drafted, emitted):
        for request_id, candidate in budget.candidates.items():
            if candidate.assigned_drafter == "model" and request_id in drafted.get("eagle", ()):
                others = [trees[request_id] for name, trees in drafted.items() if name != "eagle" and trees]
                first_tokens = candidate.subtree(list(range(len(candidate.path_probabilities))))
                for node in first_tokens.children(ROOT):
                    probed.append(any(tree.follow([first_tokens.tokens[node]]) for tree in others))
        learn(budget, drafted, emitted)

    monkeypatch.setattr(simulation.controller, "learn_acceptance", check)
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
