"""Keeps a target bound to one of the running draft replicas."""

import asyncio
import logging
from collections.abc import Callable

from outrider.errors import first_line
from outrider.speculative.remote.client import RemoteDrafter
from outrider.speculative.remote.messages import Handshake
from outrider_learning.last_error import LastError
from outrider_services.background import keep_running
from outrider_services.rpc.discovery import Discovery
from outrider_services.rpc.socket import Address, BadMessage, BlockingPeer

logger = logging.getLogger(__name__)

_DISCOVERY_PERIOD_S, _EAGER_DISCOVERY_PERIOD_S = 2.0, 0.25
_HANDSHAKE_S = 5


async def keep_draft_connected(
    remote: RemoteDrafter, discovery: Discovery, rank: Callable[[], int], last_error: LastError | None = None
) -> None:
    """Targets are numbered from 0, so they spread evenly over the drafts without agreeing on anything."""
    await keep_running(lambda: _follow_drafts(remote, discovery, rank), last_error or LastError("binding to a draft"))


async def _follow_drafts(remote: RemoteDrafter, discovery: Discovery, rank: Callable[[], int]) -> None:
    replica, peer = None, None
    while True:
        if addresses := await discovery.ask("draft", "address", _DISCOVERY_PERIOD_S):
            wanted = sorted(addresses, key=lambda address: address.replica)[rank() % len(addresses)]
            if wanted.replica != replica or peer is None or peer.is_closed:
                try:
                    replica, peer = wanted.replica, await asyncio.to_thread(_bind, remote, wanted)
                except BadMessage:  # unlike a draft replica that is down, this would show nowhere else
                    raise
                except OSError as error:
                    logger.warning("cannot reach the draft %s: %s", wanted.replica, first_line(error))
        await asyncio.sleep(_DISCOVERY_PERIOD_S if peer and not peer.is_closed else _EAGER_DISCOVERY_PERIOD_S)


def _bind(remote: RemoteDrafter, address: Address) -> BlockingPeer:
    peer = BlockingPeer(address)
    try:
        if (handshake := peer.receive(_HANDSHAKE_S)) is None:
            raise TimeoutError("it sent no greeting")
        if not isinstance(handshake, Handshake):
            raise BadMessage(f"it sent a {type(handshake).__name__} in place of a greeting")
    except OSError:
        peer.close()
        raise
    remote.bind(peer, handshake)
    logger.info("bound to the draft %s", address.replica)
    return peer
