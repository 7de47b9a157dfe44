"""Applies the deployment's purges and its retention to what this process can reach, from its start on."""

import time
from collections.abc import Mapping
from typing import Any

from outrider_learning.deployment.deployment import Deployment
from outrider_learning.errors import Faults
from outrider_learning.last_error import LastError
from outrider_learning.purge import erasure
from outrider_learning.threads import PollingThread

_PERIOD_S, _RETRY_S = 3600, 15
_RECENT_S = 3600


class Sweeper:
    """On a thread of its own, so that a slow store holds up neither a swap nor a lease."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._asked: Mapping[str, float] = {}
        self._wiped: Mapping[str, float] | None = None
        self._finished: Mapping[str, float] = {}
        self._rules = deployment.record.limits, deployment.record.stores
        self._problem = LastError("erasing old and purged text")
        self._thread = PollingThread("sweeper", self._poll, self._problem)

    @property
    def error(self) -> str | None:
        return self._problem.message

    def finish(self, purges: Mapping[str, float]) -> None:
        """The caller holds nothing more that these purges concern, and will write none of it."""
        record = self._deployment.record
        if (purges, rules := (record.limits, record.stores)) != (self._asked, self._rules):
            self._asked, self._rules = purges, rules
            self._thread.wake()

    def status(self) -> dict[str, Any]:
        """A purge through the API waits until each replica shows it here."""
        recent = {tenant: until for tenant, until in self._finished.items() if until > time.time() - _RECENT_S}
        return {"finished_purges": recent}

    def stop(self) -> None:
        self._thread.stop()

    def _poll(self) -> float:
        with self._problem.catching():
            self._sweep()
        return _RETRY_S if self.error else _PERIOD_S

    def _sweep(self) -> None:
        deployment, asked, faults = self._deployment, self._asked, Faults()
        with faults.catching():
            deployment.sync()
        if deployment.is_known:
            with faults.catching():
                if self._wiped != asked:
                    erasure.wipe_free_pages(deployment.storage)
                    self._wiped = asked
            with faults.catching():
                erasure.erase(deployment.storage, deployment.record)
                self._finished = self._wiped or {}
            with faults.catching():
                erasure.expire(deployment.storage, deployment.record)
        faults.raise_if_any()
