"""`auto` on a simulated clock: never slower, at any load, on a CPU's cost curve and on an H100's."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.speculative.simulator import CPU, EASY, H100_8B, H100_70B, HARD, HOPELESS, Simulation

MACHINES = {"cpu": CPU, "h100-8b": H100_8B, "h100-70b": H100_70B, "h100-8b-remote-draft": replace(H100_8B, hop=0.003)}
FIXED = ("off", 1, 2, 4, 8)
every_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


def controller_stats(simulation):
    return simulation.engine.stats()["controller"]


def nodes_per_step(outputs):
    return sum(output.speculation.drafted for output in outputs) / sum(output.speculation.steps for output in outputs)


@every_machine
@pytest.mark.parametrize("clients", [1, 2, 4, 8, 16, 32])
@pytest.mark.matrix
def test_auto_is_within_3_percent_of_the_best_fixed_setting(machine, clients):
    def seconds(speculation):
        return Simulation(machine).closed_loop(clients, max(10, 2 * clients), speculation=speculation)[0]

    assert seconds("auto") <= 1.03 * min(map(seconds, FIXED))


@pytest.mark.parametrize(
    ("machine", "peak_rate"), [pytest.param(CPU, 0.9, marks=pytest.mark.full), (H100_8B, 90)], ids=["cpu", "h100-8b"]
)
def test_auto_is_within_3_percent_at_every_stage_of_a_poisson_ramp(machine, peak_rate):
    rng = np.random.default_rng(0)
    stages = [(0.05, 16), (0.4, 24), (1.0, 48), (0.4, 24), (0.05, 16)]
    arrivals = np.concatenate([rng.exponential(1 / (share * peak_rate), count) for share, count in stages]).cumsum()
    starts = np.cumsum([0, *(count for _, count in stages[:-1])])

    def latency_by_stage(speculation):
        return np.add.reduceat(Simulation(machine).open_loop(arrivals, speculation=speculation), starts)

    assert (latency_by_stage("auto") <= 1.03 * np.min([latency_by_stage(setting) for setting in FIXED], axis=0)).all()


@every_machine
@pytest.mark.parametrize("clients", [1, 8])
@pytest.mark.parametrize("speculation", ["auto", {"drafter": "model"}], ids=["auto", "without lookup"])
@pytest.mark.matrix
def test_a_confident_but_useless_draft_costs_under_3_percent(machine, clients, speculation):
    off, auto = Simulation(machine), Simulation(machine)
    plain_seconds, _ = off.closed_loop(clients, 16, speculation="off", topic=HOPELESS)
    assert auto.closed_loop(clients, 16, speculation=speculation, topic=HOPELESS)[0] <= 1.03 * plain_seconds
    assert controller_stats(auto)["fallbacks"]["model"]["low_acceptance"] > 500
    stats = controller_stats(off)  # the estimate of the speed-up is 1 for plain decoding itself
    assert stats["plain_seconds"] == pytest.approx(sum(stats["seconds"].values()))


def test_probes_bring_back_a_draft_that_has_become_useful():
    simulation = Simulation(CPU)
    options = {"speculation": {"drafter": "model"}, "prompt_length": 20}
    simulation.closed_loop(1, 10, topic=HOPELESS, **options)
    assert controller_stats(simulation)["probes"] > 0
    _, outputs = simulation.closed_loop(1, 10, **options)
    assert all(output.speculation.accepted > output.speculation.steps for output in outputs[-4:])


@pytest.mark.full
def test_a_probe_sees_a_long_prompt_through():
    simulation = Simulation(CPU)
    options = {"speculation": {"drafter": "model"}, "prompt_length": 1500, "max_tokens": 200}
    simulation.closed_loop(1, 10, topic=HOPELESS, speculation={"drafter": "model"})
    _, outputs = simulation.closed_loop(1, 50, **options)
    assert all(output.speculation.accepted > output.speculation.steps for output in outputs[-4:])


def test_an_arrival_in_every_step_does_not_starve_the_draft():
    simulation, outputs = Simulation(H100_70B), []
    for seed in range(100):
        simulation.add(seed, prompt_length=30, max_tokens=24)
        outputs += simulation.finished()
    assert sum(output.speculation.accepted for output in outputs) > 10 * len(outputs)


def test_fixed_trees_cannot_crowd_out_auto():
    simulation = Simulation(H100_8B)
    for seed in range(9):
        simulation.add(seed, {"drafter": "lookup", "length": 128}, max_tokens=4000)
    _, [output] = simulation.closed_loop(1, 1, max_tokens=60)
    assert output.speculation.accepted > 0
    assert controller_stats(simulation)["fallbacks"]["lookup"]["batch_full"] > 0


def test_speculation_stops_under_load_and_returns_at_once():
    simulation = Simulation(CPU)
    before = nodes_per_step(simulation.closed_loop(1, 3)[1])
    loaded = nodes_per_step(simulation.closed_loop(64, 128, first_seed=100)[1][:64])
    after = nodes_per_step(simulation.closed_loop(1, 1, first_seed=300)[1])
    assert loaded < 0.1
    assert min(before, after) > 8
    assert controller_stats(simulation)["fallbacks"]["model"]["load"] > 1000


@every_machine
def test_a_predictable_request_gets_a_longer_speculation_in_the_same_batch(machine):
    simulation, depths = Simulation(machine), []
    simulation.engine._stats.add_step = lambda emitted, nodes, depth: depths.append(depth)
    options = {"speculation": {"drafter": "model"}, "max_tokens": 2000}
    requests = [simulation.add(seed, topic=topic, **options) for seed in range(3) for topic in (EASY, HARD)]
    for _ in range(30):
        simulation.engine.step()
    drafted = [simulation.engine._requests[request_id].reply.report.drafted for request_id in requests]
    depths = np.sum([each for each in depths if len(each) == len(requests)], axis=0)
    assert min(depths[::2]) > 3 * max(depths[1::2])
    # A GPU fills its padding with the next best nodes, which widens the other requests' trees at no cost.
    assert min(drafted[::2]) > (1 if machine.device == "cuda" else 2) * max(drafted[1::2])


def test_a_request_with_its_own_length_keeps_it_beside_auto():
    simulation = Simulation(CPU)
    fixed = simulation.add(0, speculation=3, max_tokens=2000)
    adaptive = simulation.add(1, max_tokens=2000)
    for _ in range(21):
        simulation.engine.step()
    reports = {request_id: request.reply.report for request_id, request in simulation.engine._requests.items()}
    assert reports[fixed].drafted == 3 * 20
    assert reports[adaptive].drafted > 3 * 20


@pytest.mark.parametrize("speculation", ["auto", 4])
def test_the_drafts_prefill_never_delays_a_first_token(speculation):
    simulation = Simulation(CPU)
    simulation.draft_passes.clear()
    simulation.add(0, speculation, prompt_length=250)
    assert simulation.engine.step()
    second = simulation.add(1, speculation, prompt_length=700)
    while second not in [output.request_id for output in simulation.engine.step()]:
        pass
    assert simulation.draft_passes == []
    simulation.engine.step()
    assert simulation.draft_passes[0] > 250
    assert controller_stats(simulation)["fallbacks"]["model"]["first_token_pending"] == 3


def test_a_long_prompt_is_not_prefilled_for_a_short_reply():
    simulation = Simulation(CPU)
    simulation.draft_passes.clear()
    simulation.closed_loop(1, 1, prompt_length=4000, max_tokens=8)
    assert simulation.draft_passes == []
    assert controller_stats(simulation)["fallbacks"]["model"]["catch_up"] > 0
    simulation.closed_loop(1, 1, prompt_length=4000, max_tokens=400)
    assert sum(simulation.draft_passes) > 4000


def test_the_round_trip_is_learned_and_a_very_slow_one_turns_the_draft_off():
    remote = Simulation(replace(H100_8B, hop=0.003))
    remote.closed_loop(2, 10)
    assert controller_stats(remote)["costs"]["model"]["per_call"] == pytest.approx(0.003, rel=0.2)
    slow = Simulation(replace(H100_8B, hop=0.05))
    slow.closed_loop(1, 4)
    assert controller_stats(slow)["fallbacks"]["model"]["slow_call"] > 0
    assert slow.closed_loop(1, 10)[0] <= 1.03 * Simulation(H100_8B).closed_loop(1, 10, speculation="off")[0]


def test_it_follows_a_machine_whose_batch_tokens_become_costly():
    simulation = Simulation(CPU)
    before = nodes_per_step(simulation.closed_loop(1, 4)[1])
    simulation.machine = replace(CPU, target=replace(CPU.target, per_token=0.02))
    simulation.closed_loop(1, 12, first_seed=10)
    seconds, outputs = simulation.closed_loop(1, 8, first_seed=30)
    assert nodes_per_step(outputs) < before / 2
    fixed = [Simulation(simulation.machine).closed_loop(1, 8, first_seed=30, speculation=k)[0] for k in FIXED]
    assert seconds <= 1.03 * min(fixed)


def test_statistics_say_what_it_did():
    simulation = Simulation(CPU)
    seconds, _ = simulation.closed_loop(2, 12)
    stats = simulation.engine.stats()
    account = stats["controller"]
    assert sum(account["lengths"].values()) == stats["steps"]
    assert sum(int(length) * count for length, count in account["lengths"].items()) == stats["drafted"]
    assert sum(account["seconds"].values()) == pytest.approx(seconds)
    assert 0 < account["seconds"]["draft_model"] < account["seconds"]["verify"]
    assert account["predicted_goodput"] == pytest.approx(account["measured_goodput"], rel=0.15)
