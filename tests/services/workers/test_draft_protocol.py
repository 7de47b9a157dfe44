"""A target binds only to a draft replica that speaks its version of the protocol, and neither queues without bound."""

import asyncio
import threading
from contextlib import closing

import pytest

from outrider.speculative.remote.codec import decode, encode
from outrider.speculative.remote.messages import MAX_UNANSWERED, PROTOCOL_VERSION, DraftCall, Handshake
from outrider_learning.last_error import LastError
from outrider_services.rpc.socket import BlockingPeer, Listener
from outrider_services.workers.draft_binding import keep_draft_connected
from tests.services.rig import serving, wait_until

GREETING = encode(Handshake("same", "base", 16, (), (1.0,), 0.0, 0.0, ()))
OTHER_VERSIONS = {PROTOCOL_VERSION + 1: bytes([PROTOCOL_VERSION + 1]) + GREETING[1:], 1: {"a pickled": "handshake"}}


def bind_among(greetings):
    """Returns the replicas that a target bound to, and its error, once it has either."""
    bound, last_error = [], LastError("binding")

    class Target:
        def bind(self, peer, handshake):
            bound.append(handshake.replica)
            peer.close()

    class Discovery(list):
        async def addresses(self, role):
            return [listener.address for listener in self]

    async def run():
        listeners = Discovery()
        for name, greeting in greetings.items():

            async def greet(peer, greeting=greeting):
                peer.send(greeting)
                await peer.receive()

            listeners.append(Listener(greet))
            await listeners[-1].start(name, "127.0.0.1")
        binding = asyncio.create_task(keep_draft_connected(Target(), listeners, lambda: 0, last_error))
        async with asyncio.timeout(60):
            while not bound and not last_error.message:
                await asyncio.sleep(0.01)
        binding.cancel()
        for listener in listeners:
            listener.close()

    asyncio.run(run())
    return bound, last_error.message


@pytest.mark.parametrize("version", OTHER_VERSIONS)
def test_a_draft_of_another_version_is_refused_by_name_and_passed_over(version):
    bound, error = bind_among({"other": OTHER_VERSIONS[version]})
    assert bound == []
    assert f"refused the draft other: it speaks version {version} of the draft protocol" in error
    assert bind_among({"other": OTHER_VERSIONS[version], "same": GREETING}) == (["same"], None)


def test_a_target_serves_on_beside_a_draft_of_another_version(target, monkeypatch):
    monkeypatch.setattr("outrider_services.workers.draft.encode", lambda message: OTHER_VERSIONS[PROTOCOL_VERSION + 1])
    with serving(target, target, deadline=30) as rig:
        rig.run(rig.replicas.add_draft()).result()
        draft = rig.replicas.running["draft"][0]
        greeted, send_handshake = threading.Event(), draft._send_handshake
        draft._send_handshake = lambda peer: (send_handshake(peer), greeted.set())
        assert greeted.wait(60)
        assert rig.complete(speculation=3).choices == rig.complete(speculation="off").choices
        assert rig.replica("target")["drafters"]["model"]["replica"] is None


def test_a_busy_draft_leaves_further_calls_in_the_socket(target):
    with serving(target, target, deadline=30) as rig:
        rig.run(rig.replicas.add_draft()).result()
        wait_until(lambda: rig.replica("target")["drafters"]["model"]["replica"])
        draft, awake, calls = rig.replicas.running["draft"][0], threading.Event(), []
        answer = draft._server.answer
        draft._server.answer = lambda peer, call, *others: calls.append(call) or answer(peer, call, *others)
        with closing(BlockingPeer(draft._listener.address)) as peer:
            assert isinstance(decode(peer.receive(60)), Handshake)
            draft._thread.post(awake.wait)
            for step in range(50):
                peer.send(encode(DraftCall(step, ())), 60)
            wait_until(lambda: draft._thread._jobs.qsize() > MAX_UNANSWERED)
            rig.complete(speculation="off")  # the event loop has had time to read them all
            num_queued = draft._thread._jobs.qsize()
            awake.set()
            assert num_queued < 10  # the others are the target's questions for its address
            wait_until(lambda: len(calls) == 50)
