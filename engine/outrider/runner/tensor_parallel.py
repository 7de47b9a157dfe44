"""A target across several processes of one machine. Rank 0 holds the engine; the others `follow` its passes."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from outrider.core.batch import Array, BatchShape, ForwardBatch, SequenceField
from outrider.core.block_manager import count_blocks
from outrider.core.page_pool import PoolSize
from outrider.kernels.backend import Backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import Shard
from outrider.runner.channel import Channel, Ranks
from outrider.runner.model_runner import LocalModelRunner

__all__ = ["Ranks", "TensorParallelRunner", "follow"]


class _Command(IntEnum):
    SUBMIT = 0
    COPY_SLOTS = 1
    RESIZE_CACHE = 2
    WRITE_PAGES = 3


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
        self._channel = Channel(ranks, 0)
        shared_options = {name: value for name, value in options.items() if name != "on_progress"}
        self._channel.share((checkpoint.folder, backend, num_blocks, num_positions, shared_options))
        super().__init__(checkpoint, backend, num_blocks, num_positions, **options)

    def resize_cache(self, num_blocks: int, pools: PoolSize | None = None) -> None:
        self._channel.send([_Command.RESIZE_CACHE, num_blocks, *(pools or ())], [])
        super().resize_cache(num_blocks, pools)

    def write_pages(self, changes: Array) -> None:
        self._channel.send([_Command.WRITE_PAGES], [torch.as_tensor(changes)])
        super().write_pages(changes)

    def submit(self, batch: ForwardBatch) -> Array:
        *arrays, sequences, parents, block_tables = map(torch.as_tensor, batch[:-3])
        # Only the rows and columns that this pass reads, in the order of its sequences.
        used = block_tables[:, : count_blocks(batch.max_slots)].index_select(0, sequences[:, SequenceField.TABLE_ROW])
        adapters = sequences[:0, 0] if batch.adapters is None else torch.as_tensor(batch.adapters)
        self._channel.send(
            [_Command.SUBMIT, batch.max_slots, *batch.shape], [*arrays, sequences, parents, used, adapters]
        )
        return super().submit(batch)

    def copy_slots(self, sources: Array, destinations: Array) -> None:
        self._channel.send([_Command.COPY_SLOTS], [torch.as_tensor(sources), torch.as_tensor(destinations)])
        super().copy_slots(sources, destinations)


def follow(ranks: Ranks, rank: int) -> None:
    """Never returns: it raises once any other rank has gone."""
    channel = Channel(ranks, rank)
    folder, backend, num_blocks, num_positions, options = channel.share()
    torch.set_num_threads(backend.threads)
    checkpoint = Checkpoint(folder, shard=Shard(rank, ranks.size))
    # Every rank keeps the same hidden states: that decides how many tokens the last layer's all-reduce covers.
    runner = LocalModelRunner(checkpoint, backend, num_blocks, num_positions, **options)
    uses_tensors = isinstance(backend.upload(torch.zeros(1).numpy()), Tensor)

    def convert(tensors: Sequence[Tensor]) -> Sequence[Array]:
        return tensors if uses_tensors else [tensor.numpy() for tensor in tensors]

    while True:
        (command, *numbers), arrays = channel.receive(backend.device if uses_tensors else torch.device("cpu"))
        if command == _Command.RESIZE_CACHE:
            runner.resize_cache(numbers[0], PoolSize(*numbers[1:]) if numbers[1:] else None)
        elif command == _Command.WRITE_PAGES:
            runner.write_pages(*convert(arrays))
        elif command == _Command.COPY_SLOTS:
            runner.copy_slots(*convert(arrays))
        else:
            *_, sequences, _, _, _ = arrays
            sequences[:, SequenceField.TABLE_ROW] = torch.arange(len(sequences), device=sequences.device)
            *columns, adapters = convert(arrays)
            counts = numbers[0], BatchShape(*numbers[1:])
            runner.submit(ForwardBatch._make((*columns, *counts, adapters if len(adapters) else None)))
