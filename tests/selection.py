"""Which cases a run takes, and how its workers share them."""

import os
from collections import defaultdict

import pytest


def pytest_configure(config):
    # The trainer runs only in idle time. At the same priority, the other worker's tests cannot starve it.
    if hasattr(config, "workerinput") and hasattr(os, "SCHED_IDLE"):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def covering(cases):
    """The indices of a few cases, among which each value of each parameter appears."""
    values = [{(name, id(value)) for name, value in case.items()} for case in cases]
    missing, chosen = set().union(*values), []
    while missing:
        chosen.append(max(range(len(cases)), key=lambda index: len(values[index] & missing)))
        missing -= values[chosen[-1]]
    return chosen


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    matrices = defaultdict(list)
    for item in items:
        if item.get_closest_marker("matrix") and hasattr(item, "callspec") and not item.get_closest_marker("full"):
            matrices[item.path, item.originalname].append(item)
    for cases in matrices.values():
        chosen = covering([case.callspec.params for case in cases])
        for index in set(range(len(cases))) - set(chosen):
            cases[index].add_marker("full")

    if hasattr(config, "workerinput"):
        # A file stays with one worker, which keeps its order and its fixtures. So do all the tests that start Ray.
        for item in items:
            group = "cluster" if "cluster" in item.nodeid.split("/") else item.path.stem.removeprefix("test_")
            item.add_marker(pytest.mark.xdist_group(group))
