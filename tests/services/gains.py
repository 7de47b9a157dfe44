"""Gains to store in a registry, and a scripted trainer that stores them."""

import threading
import time
from contextlib import contextmanager

from outrider_learning.registry.gain import Figures, Gain
from outrider_learning.registry.state import Lease


def figures_of(over_base, prompts=40):
    ratios = {"over_plain": 2 * over_base, "over_base": over_base, "over_base_draft": over_base - 0.2}
    intervals = {name: (round(ratio - 0.05, 2), round(ratio + 0.1, 2)) for name, ratio in ratios.items()}
    return Figures(**ratios, intervals=intervals, tokens_per_s=31.5, tokens_per_step=4.25, prompts=prompts, tokens=900)


def measure(state, over_base=1.4, requests=500, **fields):
    """Ends a measurement of the drafts that serve, as the trainer does."""
    fields = {"measured": time.time(), "drafter": "model", "versions": state.drafts.serving("model")} | fields
    state.add_gain(Gain(**figures_of(over_base).model_dump(), requests=requests, **fields))
    state.gain_is_wanted = False


def fail_to_measure(state):
    state.gain_is_wanted, state.gain_error = False, "too little held-out traffic"


def lease_of(activity="idle"):
    trainer = {"role": "trainer", "node": "here", "activity": activity}
    return Lease(token="scripted", expires=time.time() + 1000, trainer=trainer)


@contextmanager
def scripted_trainer(registry, measurements, end_job=None):
    """Answers each request for a gain with the next of `measurements`, all of which must be asked for."""
    stopping, left = threading.Event(), list(measurements)

    def run():
        while not stopping.wait(0.01):
            state = registry.read()
            if state.queued_job and not state.paused:
                end_job()
            elif state.gain_is_wanted:
                registry.update(left.pop(0) if left else fail_to_measure)

    registry.update(lambda state: state.take_lease(lease_of()))
    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
    assert left == []
