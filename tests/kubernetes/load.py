"""Clients that stream one reply after another through the Service."""

import threading
import time
from contextlib import contextmanager

from outrider import Engine, SamplingParams
from tests.kubernetes.release import NUM_TOKENS, PROMPT, stream

_PAUSE_S = 0.5  # short enough that a connection is never idle for long enough to close


def reply_of(model):
    engine = Engine(model, dtype="float32", kv_cache_gb=0.01, threads=1)
    [output] = engine.generate([PROMPT], SamplingParams(max_tokens=NUM_TOKENS, temperature=0, ignore_eos=True))
    return output.text


@contextmanager
def steady_load(release):
    """Yields the replies so far, and fails if any request did. Two of three clients keep their connection."""
    replies, failures, done = [], [], threading.Event()

    def run(headers):
        with release.client().with_options(default_headers=headers) as client:
            while not done.wait(_PAUSE_S):
                try:
                    replies.append("".join(stream(client)))
                except Exception as error:
                    failures.append(f"{time.strftime('%T')} {headers} {error!r} {error.__cause__!r}")

    threads = [threading.Thread(target=run, args=[headers]) for headers in ({}, {}, {"Connection": "close"})]
    for thread in threads:
        thread.start()
    try:
        yield replies
    finally:
        done.set()
        for thread in threads:
            thread.join()
        print(f"{len(replies)} replies, {len(failures)} failures", *failures, sep="\n")
    assert not failures
