"""Waits until a purge has reached what replicas hold in memory and on their own disks."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from outrider_learning.errors import Unavailable
from outrider_learning.purge.purge import UNFINISHED, Purged
from outrider_learning.registry.state import State
from outrider_services.rpc.discovery import Discovery

_TIMEOUT_S = 60
_POLL_S = 0.2


async def confirm_purge(purged: Purged, directory: Discovery, read_state: Callable[[], Awaitable[State]]) -> bool:
    """Returns whether a trainer was among them."""
    deadline = time.monotonic() + _TIMEOUT_S
    while True:
        asking = (directory.ask(role, "status", _TIMEOUT_S / 2) for role in ("target", "draft"))
        replicas = [entry for entries in await asyncio.gather(*asking) for entry in entries]
        if lease := (await read_state()).live_lease:
            replicas.append(lease.trainer)
        late = [entry for entry in replicas if entry.get("finished_purges", {}).get(purged.tenant, 0) < purged.until]
        if not late:
            return lease is not None
        if time.monotonic() > deadline:
            causes = (
                f"a {entry['role']} has not erased its part ({entry.get('error') or 'no error'})" for entry in late
            )
            raise Unavailable(UNFINISHED + "; ".join(dict.fromkeys(causes)))
        await asyncio.sleep(_POLL_S)
