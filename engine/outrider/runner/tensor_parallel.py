"""A target across several processes of one machine. Rank 0 holds the engine; the others `follow` its passes."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from outrider.core.batch import Array, ForwardBatch, SequenceField
from outrider.core.block_manager import count_blocks
from outrider.kernels.backend import Backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import Shard
from outrider.runner.model_runner import LocalModelRunner

_PASS_TIMEOUT = timedelta(minutes=10)  # ranks also wait this long for each other's start and first compilation
_IDLE_TIMEOUT = timedelta(days=3650)


@dataclass(frozen=True)
class Ranks:
    size: int
    meeting: Path  # a file that does not exist yet, in a private folder


class _Channel:
    """Broadcasts rank 0's commands. It fails at once when a rank's process ends."""

    def __init__(self, ranks: Ranks, rank: int) -> None:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(
            backend, f"file://{ranks.meeting}", rank=rank, world_size=ranks.size, timeout=_PASS_TIMEOUT
        )
        self._group: Any = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)

    def share(self, command: Any = None) -> Any:
        box = [command]
        dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]


class TensorParallelRunner(LocalModelRunner):
    """Rank 0's share of the model. It sends the other ranks each call, so that all of them make the same ones."""

    def __init__(
        self,
        ranks: Ranks,
        checkpoint: Checkpoint,
        backend: Backend,
        num_blocks: int,
        num_positions: int,
        **options: Any,
    ) -> None:
        """The options are those of LocalModelRunner."""
        self._channel = _Channel(ranks, 0)
        self._moves: list[tuple[Array, Array]] = []  # they travel with the next forward pass
        shared_options = {name: value for name, value in options.items() if name != "on_progress"}
        self._channel.share((checkpoint.folder, backend, num_blocks, num_positions, shared_options))
        super().__init__(checkpoint, backend, num_blocks, num_positions, **options)

    def resize_cache(self, num_blocks: int) -> None:
        self._channel.share(num_blocks)
        super().resize_cache(num_blocks)

    def submit(self, batch: ForwardBatch) -> Array:
        sequences = batch.sequences.copy()
        block_tables = batch.block_tables[sequences[:, SequenceField.TABLE_ROW], : count_blocks(batch.max_slots)]
        sequences[:, SequenceField.TABLE_ROW] = np.arange(len(sequences))
        self._channel.share((self._moves, batch._replace(sequences=sequences, block_tables=block_tables)))
        self._moves = []
        return super().submit(batch)

    def copy_slots(self, sources: Array, destinations: Array) -> None:
        self._moves.append((sources, destinations))
        super().copy_slots(sources, destinations)


def follow(ranks: Ranks, rank: int) -> None:
    """Never returns: it raises once any other rank has gone."""
    channel = _Channel(ranks, rank)
    folder, backend, num_blocks, num_positions, options = channel.share()
    torch.set_num_threads(backend.threads)
    checkpoint = Checkpoint(folder, shard=Shard(rank, ranks.size))
    # Every rank keeps the same hidden states: that decides how many tokens the last layer's all-reduce covers.
    runner = LocalModelRunner(checkpoint, backend, num_blocks, num_positions, **options)
    while True:
        if isinstance(command := channel.share(), int):
            runner.resize_cache(command)
            continue
        moves, batch = command
        for move in moves:
            runner.copy_slots(*move)
        runner.submit(batch)
