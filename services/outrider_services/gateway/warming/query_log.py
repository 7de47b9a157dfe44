"""Waits for the targets to write their records. The trainer reads the query log to its end before it starts a job."""

import asyncio
import time
from typing import Any

from outrider_services.gateway.errors import ApiError
from outrider_services.rpc.discovery import Discovery

_TIMEOUT_S, _ASK_TIMEOUT_S = 30, 8
_POLL_S = 0.2
_FIGURES_AGE_S = 0.3  # a busy target's status may be this old, and then lacks the last rows


async def wait_until_logged(discovery: Discovery) -> None:
    """Waits only for the records that are queued now, since under traffic a queue may never be empty."""
    await asyncio.sleep(_FIGURES_AGE_S)
    logs, deadline = await _read_logs(discovery), time.monotonic() + _TIMEOUT_S
    wanted = {name: log["logged"] + log["queued"] for name, log in logs.items()}
    while late := [log for name, log in logs.items() if log["logged"] < wanted.get(name, 0)]:
        if time.monotonic() > deadline:
            cause = late[0]["error"] or "it is slow"
            raise ApiError(503, f"the prompts ran, but are not in the query log yet ({cause}); start a job later")
        await asyncio.sleep(_POLL_S)
        logs = await _read_logs(discovery)


async def _read_logs(discovery: Discovery) -> dict[tuple[str, str], dict[str, Any]]:
    targets = await discovery.ask("target", "status", _ASK_TIMEOUT_S)
    kinds = "query_log", "feature_log"
    return {(target["replica"], kind): target[kind] for target in targets for kind in kinds if target[kind]}
