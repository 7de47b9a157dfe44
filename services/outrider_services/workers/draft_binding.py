"""Keeps a target bound to one of the running draft replicas."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from outrider.errors import first_line
from outrider.speculative.remote.client import RemoteDrafter
from outrider.speculative.remote.codec import ProtocolError, decode
from outrider.speculative.remote.messages import Handshake
from outrider_learning.last_error import LastError
from outrider_services.background import keep_running
from outrider_services.rpc.address import Address, probe
from outrider_services.rpc.discovery import Discovery
from outrider_services.rpc.socket import BadMessage, BlockingPeer

logger = logging.getLogger(__name__)

_DISCOVERY_PERIOD_S, _EAGER_DISCOVERY_PERIOD_S = 2.0, 0.25
_PROBE_TIMEOUT_S, _LATE_S = 2.0, 0.5
_HANDSHAKE_S = 5


async def keep_draft_connected(
    remote: RemoteDrafter, discovery: Discovery, rank: Callable[[], int], last_error: LastError | None = None
) -> None:
    """Targets are numbered from 0, so they spread evenly over the drafts without agreeing on anything."""
    await keep_running(lambda: _follow_drafts(remote, discovery, rank), last_error or LastError("binding to a draft"))


async def _follow_drafts(remote: RemoteDrafter, discovery: Discovery, rank: Callable[[], int]) -> None:
    replica, peer = None, None
    refused: set[str] = set()  # during an upgrade, some replicas may speak another version
    while True:
        running = await discovery.addresses("draft")
        refused &= {address.replica for address in running}
        addresses = [address for address in running if address.replica not in refused]
        wanted = await _first_working(order_drafts(addresses, rank())) if addresses else None
        if wanted and (wanted.replica != replica or peer is None or peer.is_closed):
            try:
                replica, peer = wanted.replica, await asyncio.to_thread(_bind, remote, wanted)
            except (BadMessage, ProtocolError) as error:
                refusal = ProtocolError(f"refused the draft {wanted.replica}: {error}")
                if len(addresses) == 1:  # unlike a draft replica that is down, this would show nowhere else
                    raise refusal from error
                logger.warning("%s", refusal)
                refused.add(wanted.replica)
            except OSError as error:
                logger.warning("cannot reach the draft %s: %s", wanted.replica, first_line(error))
        await asyncio.sleep(_DISCOVERY_PERIOD_S if peer and not peer.is_closed else _EAGER_DISCOVERY_PERIOD_S)


def order_drafts(addresses: Sequence[Address], rank: int) -> list[Address]:
    """Returns a target's own draft, and then the others, so that the targets of one that fails spread over those."""
    ordered = sorted(addresses, key=lambda address: address.replica)
    turn, own = divmod(rank, len(ordered))
    others = ordered[own + 1 :] + ordered[:own]
    turn %= len(others) or 1
    return [ordered[own], *others[turn:], *others[:turn]]


async def _first_working(addresses: Sequence[Address]) -> Address | None:
    """Probes the others only if the first fails or is late, so that a target usually talks to one draft alone."""
    probes = [asyncio.create_task(probe(addresses[0], _PROBE_TIMEOUT_S))]
    try:
        await asyncio.wait(probes, timeout=_LATE_S)
        if not (probes[0].done() and probes[0].result()):
            probes += [asyncio.create_task(probe(address, _PROBE_TIMEOUT_S)) for address in addresses[1:]]
        for address, works in zip(addresses, probes, strict=False):
            if await works:
                return address
        return None
    finally:
        for task in probes:
            task.cancel()


def _bind(remote: RemoteDrafter, address: Address) -> BlockingPeer:
    peer = BlockingPeer(address)
    try:
        if (greeting := peer.receive(_HANDSHAKE_S)) is None:
            raise TimeoutError("it sent no greeting")
        if not isinstance(handshake := decode(greeting), Handshake):
            raise BadMessage(f"it sent a {type(handshake).__name__} in place of a greeting")
    except BaseException:
        peer.close()
        raise
    remote.bind(peer, handshake)
    logger.info("bound to the draft %s", address.replica)
    return peer
