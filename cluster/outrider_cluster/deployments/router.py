"""A Serve request router. It is the public place where Serve hands over a deployment's list of running replicas.

Serve pickles this module by value, so state that the rest of the process must see cannot be kept here.
"""

import random
from typing import Any

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from outrider_cluster.deployments import address_book


class AddressRouter(FIFOMixin, RequestRouter):
    def initialize_state(self, **kwargs: Any) -> None:
        self._role = kwargs["role"]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        address_book.update(self._role, [replica.replica_metadata for replica in replicas])
        super().update_replicas(replicas)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Outrider's own calls are broadcasts, which do not come here."""
        if pending_request:
            pending_request.routing_context.should_backoff = True
        return [random.sample(candidate_replicas, min(2, len(candidate_replicas)))]
