"""The host's parts of a step. benchmarks/host_time.py measures them, and the simulator charges them."""

from functools import partial

from outrider import Engine

# Seconds for each call, and for each request in it.
HOST_SECONDS = {
    "schedule": (10e-6, 1.5e-6),
    "plan": (150e-6, 3e-6),
    "lookup": (120e-6, 10e-6),
    "draft": (150e-6, 4e-6),
    "draft pass": (80e-6, 0),
    "verify": (200e-6, 3e-6),
    "receive": (10e-6, 1e-6),
    "commit": (350e-6, 15e-6),
    "ahead": (200e-6, 4e-6),
    "call": (150e-6, 3e-6),
    "answer": (150e-6, 4e-6),
}


def wrap_phases(host, run):
    """Makes an engine or a draft server call `run(phase, number of requests, work)` for each phase. Phases may nest."""

    def wrap(owner, method, phase, count):
        work = getattr(owner, method)

        def wrapped(*arguments, **options):
            return run(phase, count(*arguments), partial(work, *arguments, **options))

        setattr(owner, method, wrapped)

    def wrap_drafter(drafter):
        wrap(drafter, "_start", "draft", lambda runner, jobs, *_: len(jobs))
        wrap(drafter, "_pass", "draft pass", lambda *_: 0)

    if not isinstance(host, Engine):
        wrap(host, "_draft", "answer", lambda jobs, *_: len(jobs))
        wrap_drafter(host._drafter)
        return
    wrap(host, "_schedule", "schedule", lambda: len(host._scheduler.running))
    wrap(host._speculator, "draft", "plan", lambda scheduled, _: len(scheduled))
    wrap(host._target, "verify", "verify", lambda scheduled, *_: len(scheduled))
    wrap(host._committer, "_take_tokens", "receive", lambda step, _: len(step.scheduled))
    wrap(host._committer, "commit", "commit", lambda step, *_: len(step.scheduled))
    for name, drafter in host._speculator._drafters.items():
        if name in ("lookup", "ahead"):
            wrap(drafter, "submit", name, lambda jobs, _: len(jobs))
        elif drafter is host._remote:
            wrap(drafter, "_call", "call", lambda now, _, remote=drafter: max(len(now), len(remote._ahead)))
        else:
            wrap_drafter(drafter)
