"""Clients that stream one reply after another through the Service."""

import threading
import time

from outrider import Engine, SamplingParams
from tests.kubernetes.release import NUM_TOKENS, PROMPT, stream
from tests.services.rig import wait_until

_PAUSE_S = 0.5  # short enough that a connection is never idle for long enough to close


def reply_of(model):
    engine = Engine(model, dtype="float32", kv_cache_gb=0.01, threads=1)
    [output] = engine.generate([PROMPT], SamplingParams(max_tokens=NUM_TOKENS, temperature=0, ignore_eos=True))
    return output.text


class SteadyLoad:
    """Fails on leaving if any request did. Two of its three clients keep their connection."""

    def __init__(self, release):
        self.replies, self._failures, self._release, self._done = [], [], release, threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=[headers]) for headers in ({}, {}, {"Connection": "close"})
        ]
        self._num_reconnections = 0

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.wait_for_replies()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        print(f"{len(self.replies)} replies, {len(self._failures)} failures")
        assert self._failures == []

    def wait_for_replies(self):
        count = len(self.replies)
        wait_until(lambda: len(self.replies) > count + 2 * len(self._threads))

    def reconnect(self):
        self._num_reconnections += 1

    def _run(self, headers):
        while not self._done.is_set():
            seen = self._num_reconnections
            with self._release.client().with_options(default_headers=headers) as client:
                while seen == self._num_reconnections and not self._done.wait(_PAUSE_S):
                    try:
                        self.replies.append("".join(stream(client)))
                    except Exception as error:
                        self._failures.append(f"{time.strftime('%T')} {headers} {error!r} {error.__cause__!r}")
