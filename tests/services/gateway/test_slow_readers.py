"""The limit on how long a reply may wait for its client. test_load.py has a client on a real socket."""

import asyncio
import time

from outrider_services.gateway.http.slow_readers import DropSlowReaders

CHUNK = {"type": "http.response.body", "body": b"x", "more_body": True}


def is_dropped(send, num_chunks, idle_s=0):
    async def app(scope, receive, send):
        disconnect = asyncio.ensure_future(receive())
        for _ in range(num_chunks):
            await asyncio.sleep(idle_s)
            await send(CHUNK)
        await asyncio.sleep(0.01)
        outcome.append(disconnect.done())

    outcome = []
    asyncio.run(DropSlowReaders(app, timeout_seconds=0.06)({"type": "http"}, asyncio.Event().wait, send))
    return outcome[0]


def test_short_waits_add_up():
    assert is_dropped(lambda _: asyncio.sleep(0.005), num_chunks=500)


def test_waiting_for_the_model_does_not_count():
    async def send(_):
        pass

    assert not is_dropped(send, num_chunks=3, idle_s=0.1)


def test_a_pause_of_the_proxy_does_not_count():
    async def send(_):
        time.sleep(0.2)
        await asyncio.sleep(0.001)

    assert not is_dropped(send, num_chunks=1)
