"""The host works ahead of a simulated GPU, and the controller counts the time for which it cannot."""

from dataclasses import replace

import pytest

from outrider.outputs import join_outputs
from tests.engine.rig import run_to_end
from tests.engine.speculative.host_phases import HOST_SECONDS
from tests.engine.speculative.simulator import H100_8B_1B, HOPELESS, PLACEMENTS, Simulation, tokens_per_second


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("clients", [1, 4, 16, *(pytest.param(n, marks=pytest.mark.full) for n in (64, 128, 256))])
@pytest.mark.matrix
def test_auto_is_within_3_percent_of_the_best_fixed_setting_with_a_1b_draft(placement, clients):
    speeds = [tokens_per_second(H100_8B_1B, placement, clients, each) for each in ("auto", "off", 1, 2, 3, 4, 8)]
    assert speeds[0] >= 0.97 * max(speeds[1:])


def busy_share(simulation, num_requests, speculation):
    for seed in range(num_requests):
        simulation.add(seed, speculation, prompt_length=20, max_tokens=1000)
    for _ in range(10):
        simulation.engine.step()
    device = simulation.device
    started, busy, num_waits = device.finish_time(), device.busy_seconds, device.num_waits
    for _ in range(10):
        simulation.engine.step()
    assert device.num_waits - num_waits == 10
    return (device.busy_seconds - busy) / (device.finish_time() - started)


@pytest.mark.parametrize("num_requests", [1, 64])
@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_the_device_does_not_wait_for_the_host_unless_overlap_is_off(num_requests, speculation):
    assert busy_share(Simulation(H100_8B_1B), num_requests, speculation) > 0.99
    assert busy_share(Simulation(H100_8B_1B, overlap=False), num_requests, speculation) < 0.9


def test_a_reply_is_the_same_with_and_without_overlap():
    def replies(overlap):
        simulation = Simulation(H100_8B_1B, overlap=overlap)
        ids = [simulation.add(seed, speculation) for seed, speculation in enumerate(["auto", "off", 3])]
        outputs = run_to_end(simulation.engine)
        return [join_outputs(outputs[request_id]).token_ids for request_id in ids]

    assert replies(overlap=True) == replies(overlap=False)


@pytest.mark.parametrize("overlap", [True, False])
def test_a_useless_lookup_is_dropped_only_where_the_device_waits_for_it(overlap, monkeypatch):
    monkeypatch.setitem(HOST_SECONDS, "lookup", (0, 100e-6))

    def run(speculation):
        simulation = Simulation(H100_8B_1B, overlap=overlap)
        seconds, _ = simulation.closed_loop(16, 32, speculation=speculation, topic=HOPELESS, prompt_length=10)
        return seconds, simulation.engine.stats()["controller"]["fallbacks"].get("lookup", {}).get("load", 0)

    (plain_seconds, _), (seconds, num_skipped) = run("off"), run({"drafter": "lookup"})
    assert seconds <= 1.03 * plain_seconds
    assert (num_skipped > 1000) == (not overlap)


def test_auto_keeps_up_on_a_gpu_that_is_faster_than_its_host():
    small = replace(H100_8B_1B, target=H100_8B_1B.draft, draft=replace(H100_8B_1B.draft, memory=0.0003))
    speeds = [tokens_per_second(small, "colocated", 32, each) for each in ("auto", "off", 2, 4)]
    assert speeds[0] >= 0.97 * max(speeds[1:])
