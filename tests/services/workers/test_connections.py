"""The connections between replicas, when one end pauses, stops reading or sends nonsense."""

import asyncio
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from outrider import SamplingParams
from outrider_learning.last_error import LastError
from outrider_services.gateway.targets.pool import TargetPool
from outrider_services.rpc.messages import GatewayHeartbeat, Prompt, Submit
from outrider_services.rpc.socket import BlockingPeer, Listener
from outrider_services.workers.draft_binding import keep_draft_connected
from tests.services.rig import serving, wait_until

TARGET, CONNECTION = "outrider_services.workers.target", "outrider_services.gateway.targets.connection"
NONSENSE = struct.pack("!I", 8) + b"nonsense"
SUBMIT = Submit([Prompt("a", [1, 2], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True))], "default", False)


class FixedDiscovery:
    def __init__(self, address):
        self.address = address
        self.faults = []

    async def addresses(self, role):
        if self.faults:
            raise self.faults.pop()
        return [self.address]


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    for module in (TARGET, CONNECTION):
        monkeypatch.setattr(f"{module}.HEARTBEAT_S", 0.01)
    monkeypatch.setattr("outrider_services.gateway.targets.pool._DISCOVERY_PERIOD_S", 0.5)
    monkeypatch.setattr("outrider_services.background.RESTART_DELAY_S", 0.01)


@pytest.fixture(scope="module")
def own_rig(target):
    with serving(target) as rig:
        yield rig


@asynccontextmanager
async def connected(discovery):
    """A gateway's pool on the test's own event loop, which the test can pause while the target runs on."""
    pool = TargetPool(discovery, failover_seconds=0)
    task = asyncio.create_task(pool.stay_connected())
    assert await pool.wait_until_ready(60)
    yield pool
    task.cancel()


def generate_with_pauses(rig, pause):
    """Returns the tokens, and how often the request was resumed. `pause` blocks the gateway twice in mid-stream."""
    step, allowed = rig.engine.step, [0]

    def rationed_step():
        rig.engine.held = allowed[0] <= 0
        allowed[0] -= not rig.engine.held
        return step()

    async def run():
        tokens, allowed[0] = [], 1
        prompt = replace(SUBMIT.prompts[0], params=replace(SUBMIT.prompts[0].params, speculation="off"))
        async with connected(FixedDiscovery(rig.host.address())) as pool:
            deadline = asyncio.get_running_loop().time() + 600
            async with aclosing(pool.generate(replace(SUBMIT, prompts=[prompt]), deadline)) as outputs:
                async for _, output in outputs:
                    tokens += output.token_ids
                    if len(tokens) in (3, 6):
                        pause()
                    allowed[0] += 1
            return tokens, pool.num_resumed

    rig.engine.step = rationed_step
    try:
        return asyncio.run(run())
    finally:
        rig.engine.step, rig.engine.held = step, False


def test_a_gateway_does_not_blame_the_target_for_its_own_pauses(own_rig, monkeypatch):
    expected = generate_with_pauses(own_rig, lambda: None)
    monkeypatch.setattr(f"{CONNECTION}._SILENCE_S", 1)
    assert generate_with_pauses(own_rig, lambda: time.sleep(1.1)) == expected == (expected[0], 0)


def test_a_target_disconnects_a_silent_gateway_which_resumes_its_stream_each_time_that_it_wakes(own_rig, monkeypatch):
    expected, _ = generate_with_pauses(own_rig, lambda: None)

    def pause_until_disconnected():
        with monkeypatch.context() as patch:
            patch.setattr(f"{TARGET}._SILENCE_S", 0.3)
            paused = time.monotonic()
            wait_until(lambda: not own_rig.engine.has_work and time.monotonic() > paused + 0.3)

    monkeypatch.setattr(f"{CONNECTION}._PAUSE_S", 0.25)
    assert generate_with_pauses(own_rig, pause_until_disconnected) == (expected, 2)


def test_a_gateway_that_talks_but_does_not_read_is_disconnected(own_rig, monkeypatch):
    monkeypatch.setattr(f"{TARGET}._SHORT_SILENCE_S", 0.1)
    before = wait_until(lambda: set(own_rig.host._listener.peers))
    with own_rig.holding(), closing(BlockingPeer(own_rig.host.address())) as gateway:
        gateway.send(SUBMIT, 60)
        wait_until(lambda: own_rig.engine.has_work)
        [peer] = own_rig.host._listener.peers - before
        own_rig.host._loop.call_soon_threadsafe(peer.send, bytes(40 << 20))
        with pytest.raises(ConnectionError):
            wait_until(lambda: gateway.send(GatewayHeartbeat(), 60))
        wait_until(lambda: not own_rig.engine.has_work)
        assert peer._writer.transport.get_write_buffer_size() == 0


def test_a_drain_does_not_wait_for_a_frozen_gateway(target, monkeypatch):
    monkeypatch.setattr(f"{TARGET}._SILENCE_S", 3600)
    monkeypatch.setattr(f"{TARGET}._SHORT_SILENCE_S", 0.1)
    with serving(target) as rig, rig.holding(), closing(BlockingPeer(rig.host.address())) as gateway:
        gateway.send(SUBMIT, 60)
        wait_until(lambda: rig.engine.has_work)
        rig.run(rig.host.drain()).result(60)
        wait_until(lambda: not rig.engine.has_work)


def test_nonsense_from_one_gateway_ends_only_its_connection(own_rig, caplog):
    with closing(BlockingPeer(own_rig.host.address())) as gateway:
        gateway._socket.sendall(NONSENSE)
        with pytest.raises(ConnectionError):
            wait_until(lambda: gateway.receive(1) and False)
    assert "a message that cannot be read" in caplog.text
    assert own_rig.complete(max_tokens=3).usage.completion_tokens == 3


def test_an_error_in_service_discovery_is_shown_and_cuts_no_connection(own_rig):
    async def run():
        discovery = FixedDiscovery(own_rig.host.address())
        async with connected(discovery) as pool, asyncio.timeout(60):
            connections = pool._available()
            discovery.faults.append(AttributeError("renamed"))
            while not pool.error:
                await asyncio.sleep(0.01)
            assert (pool.error, pool._available()) == ("renamed", connections)

    asyncio.run(run())


def test_targets_that_are_listed_but_frozen_or_dead_take_no_thread_and_are_logged_once(own_rig, caplog, monkeypatch):
    async def addresses(role):
        rounds.append(role)
        return listed

    async def run():
        asyncio.get_running_loop().set_default_executor(stopped)
        async with connected(SimpleNamespace(addresses=addresses)) as pool, asyncio.timeout(60):
            while len(rounds) < 3:
                await asyncio.sleep(0.01)
            return list(pool._available())

    monkeypatch.setattr("outrider_services.gateway.targets.pool._EAGER_DISCOVERY_PERIOD_S", 0.1)
    healthy, rounds, stopped = own_rig.host.address(), [], ThreadPoolExecutor(1)
    stopped.shutdown()
    with socket.create_server(("127.0.0.1", 0)) as frozen, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        ports = {"frozen": frozen.getsockname()[1], "dead": dead.getsockname()[1]}
        listed = [*(replace(healthy, replica=name, port=port) for name, port in ports.items()), healthy]
        assert asyncio.run(run()) == [healthy.replica]
    assert caplog.text.count("lost the target dead") == 1


def test_binding_outlives_a_handshake_that_does_not_unpickle():
    class Remote:
        def bind(self, peer, handshake):
            raise AssertionError("nonsense was taken for a handshake")

    async def run():
        callers, last_error = [], LastError("binding")

        async def handshake(peer):
            callers.append(peer)
            peer._writer.write(NONSENSE)
            await peer.receive()

        listener = Listener(handshake)
        await listener.start("draft", "127.0.0.1")
        binding = asyncio.create_task(
            keep_draft_connected(Remote(), FixedDiscovery(listener.address), lambda: 0, last_error)
        )
        async with asyncio.timeout(60):
            while len(callers) < 3:
                await asyncio.sleep(0.01)
        assert "a message that cannot be read" in last_error.message
        binding.cancel()
        listener.close()

    asyncio.run(run())
