"""The threads that compile grammars off the engine's thread. No tenant can hold them all."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

Result = TypeVar("Result")

_NUM_THREADS, _THREADS_PER_TENANT = 4, 3


class GrammarThreads:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="grammar")
        self._shares: dict[str, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, _THREADS_PER_TENANT))

    async def run(self, tenant: str, call: Callable[[], Result]) -> Result:
        loop, share = asyncio.get_running_loop(), self._shares[tenant]
        await share.acquire()
        running = self._threads.submit(call)
        # A thread cannot be cancelled, so it counts until it ends, even if its client has left.
        running.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(share.release))
        return await asyncio.wrap_future(running)
