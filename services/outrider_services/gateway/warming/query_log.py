"""Waits for the targets to write their records. The trainer reads the query log to its end before it starts a job."""

import asyncio
import time
from typing import Any

from outrider_services.gateway.errors import ApiError
from outrider_services.rpc.discovery import Discovery

_TIMEOUT_S, _ASK_TIMEOUT_S = 30, 8
_POLL_S = 0.2


async def wait_until_logged(discovery: Discovery) -> None:
    """Waits only for the records that are queued now, since under traffic a queue may never be empty."""
    logs, deadline = await _read_logs(discovery), time.monotonic() + _TIMEOUT_S
    wanted = {name: log["logged"] + log["queued"] for name, log in logs.items()}
    while late := [log for name, log in logs.items() if log["logged"] < wanted.get(name, 0)]:
        if time.monotonic() > deadline:
            cause = late[0]["error"] or "it is slow"
            raise ApiError(503, f"the prompts ran, but are not in the query log yet ({cause}); start a job later")
        await asyncio.sleep(_POLL_S)
        logs = await _read_logs(discovery)


async def _read_logs(discovery: Discovery) -> dict[tuple[str, str], dict[str, Any]]:
    """A busy target's figures are from its last step, so this waits for some that are newer than the call."""
    started = time.monotonic()
    while True:
        waited = time.monotonic() - started
        targets = await discovery.ask("target", "status", _ASK_TIMEOUT_S)
        if waited > _TIMEOUT_S or all(target["age_seconds"] <= waited for target in targets):
            kinds = "query_log", "feature_log"
            return {(target["replica"], kind): target[kind] for target in targets for kind in kinds if target[kind]}
        await asyncio.sleep(_POLL_S)
