"""Prints the median real time that the controller and the lookup drafter take a step.

Run it as `python -m tests.engine.speculative.overhead`.
"""

from unittest import mock

import numpy as np

from tests.engine.speculative.simulator import CPU, EASY, H100_8B, ORDINARY, Simulation

STEPS = 100


def measure(machine, num_requests):
    with mock.patch.dict("outrider.engine._BATCH_LIMITS", {machine.device: (300 * num_requests, num_requests)}):
        simulation = Simulation(machine, count_real_time=True)
    engine = simulation.engine
    for seed in range(num_requests):
        # Easy replies soon repeat themselves, which gives the lookup drafter long matches to follow.
        simulation.add(seed, topic=ORDINARY if seed % 4 else EASY, prompt_length=300, max_tokens=4000)
    for _ in range(20):
        engine.step()
    totals = []
    for _ in range(STEPS):
        engine.step()
        totals.append([simulation.controller.stats.seconds[part] for part in ("control", "draft_lookup")])
    assert engine.stats()["running"] == num_requests
    return 1000 * np.median(np.diff(totals, axis=0), axis=0)


if __name__ == "__main__":
    for name, machine in (("two CPU cores", CPU), ("H100, 8B", H100_8B)):
        for num_requests in (32, 320):
            control, lookup = measure(machine, num_requests)
            print(f"{name}, {num_requests} requests: controller {control:.2f} ms, lookup {lookup:.2f} ms")
