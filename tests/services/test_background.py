"""No thread or task dies unseen, and no pause of our own counts against a peer."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future

import pytest

from outrider_learning.last_error import LastError
from outrider_services.background import keep_running
from outrider_services.rpc.timeout import PeerTimeout
from outrider_services.workers.grammar_threads import GrammarThreads
from outrider_services.workers.model_thread import ModelThread


class Panic(BaseException):
    """As a Rust library raises."""


def fail(error):
    raise error


async def start_thread():
    thread = ModelThread("engine")

    def work():
        while thread.run_job():
            pass

    await thread.start(lambda: None, work, lambda: None)
    return thread


@pytest.mark.parametrize("kind", [ValueError, Panic])
def test_an_error_in_a_call_goes_to_its_caller_alone(kind):
    async def run():
        thread = await start_thread()
        assert isinstance(thread.call(lambda: fail(kind())).exception(60), kind)
        assert thread.call(lambda: 7).result(60) == 7
        thread.check_health()
        await thread.stop()

    asyncio.run(run())


@pytest.mark.parametrize("kind", [ValueError, Panic])
def test_a_thread_that_ends_fails_its_waiting_and_later_calls_with_the_cause(kind):
    async def run():
        thread, released = await start_thread(), threading.Event()
        thread.post(lambda: (released.wait(), fail(kind("out of luck"))))
        waiting, cancelled = thread.call(lambda: 1), thread.call(lambda: 2)
        cancelled.cancel()
        released.set()
        await thread.stop()
        for call in (lambda: waiting.result(60), lambda: thread.call(lambda: 3).result(60), thread.check_health):
            with pytest.raises(RuntimeError, match="thread has stopped: out of luck"):
                call()

    asyncio.run(run())


def test_a_panic_while_loading_reaches_the_starter():
    async def run():
        with pytest.raises(Panic):
            await asyncio.wait_for(ModelThread("engine").start(lambda: fail(Panic()), print, lambda: None), 60)

    asyncio.run(run())


@pytest.mark.parametrize("error", [ValueError("why"), Panic("why"), asyncio.CancelledError("why")], ids=repr)
def test_a_task_is_started_again_and_shows_its_error_until_it_has_lasted(error, monkeypatch):
    monkeypatch.setattr("outrider_services.background.RESTART_DELAY_S", 0)
    monkeypatch.setattr("outrider_services.background._RECOVERED_AFTER_S", 0.01)
    last_error, seen = LastError("searching"), []

    async def search():
        seen.append(last_error.message)
        if len(seen) == 1:
            raise error
        await asyncio.Event().wait()

    async def run():
        task = asyncio.create_task(keep_running(search, last_error))
        async with asyncio.timeout(60):
            while len(seen) < 2 or last_error.message:
                await asyncio.sleep(0.005)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(run())
    assert seen == [None, "why"]


def test_an_error_is_shown_even_if_it_cannot_be_logged(monkeypatch):
    monkeypatch.setattr(logging.Logger, "handle", lambda *_: fail(RecursionError()))
    last_error = LastError("the query log")
    with last_error.catching():
        raise OSError("disk full")
    assert last_error.message == "disk full"
    with last_error.catching():
        pass
    assert last_error.message is None


def test_a_peer_timeout_is_not_used_up_by_our_own_pause_but_does_end(monkeypatch):
    monkeypatch.setattr("outrider_services.rpc.timeout._TICK_S", 0.01)

    async def run():
        peer_timeout = PeerTimeout(0.2)
        async with peer_timeout.waiting():
            time.sleep(0.25)
            await asyncio.sleep(0.001)
        with pytest.raises(TimeoutError):
            async with peer_timeout.waiting():
                await asyncio.sleep(60)

    asyncio.run(run())


def test_a_tenant_cannot_hold_every_compiler_even_by_leaving_and_coming_back():
    async def run():
        compilers, stuck, started = GrammarThreads(), Future(), []

        def compile_slowly():
            started.append(True)
            stuck.result()

        try:
            for _ in range(3):
                tasks = [asyncio.create_task(compilers.run("greedy", compile_slowly)) for _ in range(8)]
                await asyncio.sleep(0)
                while len(started) < 3:
                    await asyncio.sleep(0.005)
                assert await asyncio.wait_for(compilers.run("other", lambda: "done"), 60) == "done"
                for task in tasks:
                    task.cancel()
            assert len(started) == 3
        finally:
            stuck.set_result(None)
        assert await asyncio.wait_for(compilers.run("greedy", lambda: "again"), 60) == "again"

    asyncio.run(run())
