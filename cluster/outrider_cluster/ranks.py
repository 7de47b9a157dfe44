"""A target's other tensor-parallel ranks: Ray tasks in the bundles of its placement group, which end with it."""

import asyncio
import tempfile
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.errors import StartupError

if TYPE_CHECKING:
    from outrider.parallel import Ranks


class RankTasks:
    def __init__(self, size: int, gpus: float) -> None:
        self._size = size
        self._folder = tempfile.TemporaryDirectory(prefix="outrider-ranks-")
        self._meeting = Path(self._folder.name) / "meeting"
        task: Any = ray.remote(num_cpus=0, num_gpus=gpus, max_retries=0)(_follow)
        group = ray.util.get_current_placement_group()
        self._tasks = [
            asyncio.ensure_future(
                task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank)).remote(
                    size, self._meeting, rank
                )
            )
            for rank in range(1, size)
        ]

    def describe(self) -> "Ranks":
        """This imports torch."""
        from outrider.parallel import Ranks

        return Ranks(self._size, self._meeting)

    async def guard(self, start: Awaitable[None]) -> None:
        """Rank 0 would wait for minutes for a rank that has failed to start."""
        starting = asyncio.ensure_future(start)
        await asyncio.wait([starting, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
        self.check_health()

    def check_health(self) -> None:
        for rank, task in enumerate(self._tasks, 1):
            if task.done():
                cause = str(task.exception()).strip().splitlines()[-1]
                raise StartupError(f"tensor-parallel rank {rank} has ended: {cause}")


def _follow(size: int, meeting: Path, rank: int) -> None:
    from outrider.parallel import Ranks, follow

    follow(Ranks(size, meeting), rank)
