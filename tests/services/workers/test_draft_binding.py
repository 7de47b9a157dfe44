"""Which draft replica a target chooses, and how many it talks to."""

import asyncio
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from outrider.speculative.remote.codec import encode
from outrider.speculative.remote.messages import Handshake
from outrider_services.rpc.address import Address, probe
from outrider_services.rpc.socket import Listener
from outrider_services.workers.draft_binding import keep_draft_connected, order_drafts
from tests.services.rig import serving

BINDING = "outrider_services.workers.draft_binding"


class Draft:
    def __init__(self):
        self.listener, self.awake, self.num_probes = Listener(self._greet, self._check), asyncio.Event(), 0
        self.awake.set()

    async def _check(self):
        self.num_probes += 1
        await self.awake.wait()

    async def _greet(self, peer):
        peer.send(encode(Handshake(self.listener.address.replica, "base", 16, (), (1.0,), 0.0, 0.0, ())))
        await peer.receive()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(("num_targets", "num_drafts"), [(1, 1), (2, 2), (12, 4), (800, 100)])
def test_targets_spread_evenly_and_so_do_those_of_a_draft_that_fails(num_targets, num_drafts):
    drafts = [Address(f"draft-{index}", "", 0, b"", b"") for index in range(num_drafts)]
    orders = [order_drafts(drafts[:: (-1) ** rank], rank) for rank in range(num_targets)]
    assert all(len(order) == num_drafts and set(order) == set(drafts) for order in orders)
    assert Counter(order[0] for order in orders) == dict.fromkeys(drafts, num_targets // num_drafts)
    assert num_drafts == 1 or len({(order[0], order[1]) for order in orders}) == num_targets


def test_a_target_probes_only_its_own_draft_until_that_fails_and_then_moves_and_returns(monkeypatch):
    async def run():
        async def addresses(role):
            return [draft.listener.address for draft in drafts]

        def bind(peer, handshake):
            peers[handshake.replica] = peer
            bound.append(handshake.replica)

        own, hung, dead, healthy = drafts = [Draft() for _ in range(4)]
        for name, draft in zip("abcd", drafts, strict=True):
            await draft.listener.start(name, "127.0.0.1")
        hung.awake.clear()
        dead.listener.close()
        discovery = SimpleNamespace(addresses=addresses)
        binding = asyncio.create_task(keep_draft_connected(SimpleNamespace(bind=bind), discovery, lambda: 0))
        await until(lambda: own.num_probes > 3)
        assert (bound, hung.num_probes, healthy.num_probes) == (["a"], 0, 0)
        for name, seconds in (("_LATE_S", 0.01), ("_PROBE_TIMEOUT_S", 0.2)):
            monkeypatch.setattr(f"{BINDING}.{name}", seconds)
        await until(lambda probes=own.num_probes: own.num_probes > probes)
        own.awake.clear()
        await until(lambda: bound[-1] == "d")
        own.awake.set()
        await until(lambda: bound[-1] == "a")
        binding.cancel()
        for each in (*peers.values(), *(draft.listener for draft in drafts)):
            each.close()

    bound, peers = [], {}
    for name, seconds in (("_DISCOVERY_PERIOD_S", 0.01), ("_LATE_S", 60), ("_PROBE_TIMEOUT_S", 60)):
        monkeypatch.setattr(f"{BINDING}.{name}", seconds)
    asyncio.run(run())
    assert set(bound) == {"a", "d"}


def test_a_draft_whose_thread_hangs_fails_its_probe_and_a_probe_counts_as_no_target(target):
    with serving(target, target) as rig:
        rig.run(rig.replicas.add_draft()).result()
        draft, awake = rig.replicas.running["draft"][0], threading.Event()
        draft._send_handshake = pytest.fail
        draft._thread.post(awake.wait)
        try:
            assert not asyncio.run(probe(draft._listener.address, 0.1))
        finally:
            awake.set()
        assert asyncio.run(probe(draft._listener.address, 60))
        draft.check_health()
