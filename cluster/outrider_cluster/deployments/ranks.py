"""A target's other tensor-parallel ranks: Ray tasks in the bundles of its placement group, which end with it."""

import asyncio
import logging
import os
import tempfile
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.errors import StartupError

if TYPE_CHECKING:
    from outrider.runner.tensor_parallel import Ranks

logger = logging.getLogger(__name__)


class RankTasks:
    def __init__(self, size: int, gpus: float) -> None:
        self._size = size
        self._folder = tempfile.TemporaryDirectory(prefix="outrider-ranks-", dir=os.environ.get("RAY_TMPDIR"))
        self._rendezvous = Path(self._folder.name) / "meeting"
        task: Any = ray.remote(num_cpus=0, num_gpus=gpus, max_retries=0)(_run_rank)
        group: Any = ray.util.get_current_placement_group()
        self._tasks = [
            asyncio.ensure_future(
                task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank)).remote(
                    size, self._rendezvous, rank
                )
            )
            for rank in range(1, size)
        ]

    def describe(self) -> "Ranks":
        """Returns what rank 0's engine needs to join the other ranks. It imports torch."""
        from outrider.runner.tensor_parallel import Ranks

        return Ranks(self._size, self._rendezvous)

    async def guard(self, start: Awaitable[None]) -> None:
        """Awaits `start`, but fails at once if a rank dies, for which rank 0 would otherwise wait for minutes.

        After the start, the death of any rank ends this process.
        """
        starting = asyncio.ensure_future(start)
        await asyncio.wait([starting, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
        for task in self._tasks:
            if task.done():
                raise StartupError(self._explain(task))
            task.add_done_callback(self._exit)

    def _exit(self, task: asyncio.Future[None]) -> None:
        """Ends the process: rank 0 may be stuck in a collective, and nothing else would release its requests."""
        if not task.cancelled():
            logger.error("%s", self._explain(task))
            os._exit(1)

    def _explain(self, task: asyncio.Future[None]) -> str:
        cause = str(task.exception()).strip().splitlines()[-1]
        return f"tensor-parallel rank {1 + self._tasks.index(task)} has ended: {cause}"


def _run_rank(size: int, rendezvous: Path, rank: int) -> None:
    from outrider.runner.tensor_parallel import Ranks, follow

    follow(Ranks(size, rendezvous), rank)
