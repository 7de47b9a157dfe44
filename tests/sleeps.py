"""Takes the waiting out of a test's own coroutines."""

import asyncio
import threading


def skip_sleeps(monkeypatch, on_sleep):
    """Only in this thread. Servers of other tests run in other threads, and would spin."""
    real_sleep, thread = asyncio.sleep, threading.current_thread()

    async def sleep(seconds, result=None):
        if threading.current_thread() is thread:
            on_sleep(seconds)
            seconds = 0
        return await real_sleep(seconds, result)

    monkeypatch.setattr(asyncio, "sleep", sleep)
