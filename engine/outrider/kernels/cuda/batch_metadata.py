"""A batch in arrays whose addresses and shapes are fixed, which is all that a replayed graph can be told."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from outrider.core.batch import ForwardBatch
from outrider.kernels.cuda import tiling as limits
from outrider.kernels.cuda.lora import TokenAdapters
from outrider.kernels.cuda.planning import MASK_BITS, SEQUENCE_FIELDS, TASK_FIELDS, plan_batch
from outrider.kernels.cuda.tiling import Tile, Tiling

_ALIGNMENT = 2  # in 64-bit integers; Triton compiles a kernel again for a pointer that is not aligned


@dataclass(frozen=True)
class Buffers:
    """The memory behind a TritonBatch. Passes of different sizes can take turns with it."""

    columns: Tensor  # [6, tokens]: the first six arrays of TritonBatch
    # [tasks, TASK_FIELDS]. A task is one split of one tile's context: the tile's number of tokens (0 for no task), its
    # first token and first slot, the tree's first slot, the block table's address, the split's index, the number of
    # splits, and the first token's first part.
    tasks: Tensor
    paths: Tensor  # [tokens, nodes]: the slots of a node's ancestors and its own, by depth
    # [tokens, words]: a bit for each slot that a node sees. The first word is the one that holds the tree's first slot.
    tree_masks: Tensor
    # [tokens, SEQUENCE_FIELDS]. For each sequence that has tokens: its first token, their number, its first slot, the
    # tree's first slot, and the block table's address.
    sequences: Tensor
    num_sequences: Tensor  # [1]: how many of those rows the pass has

    @classmethod
    def allocate(cls, tiling: Tiling, size: int, max_nodes: int, device: torch.device) -> Self:
        num_words = max_nodes // MASK_BITS.value + 1
        num_tasks = sum(count for _, count in tiling.count_tasks(size))
        return cls(
            torch.empty(6, size + -size % _ALIGNMENT, dtype=torch.int64, device=device),
            torch.empty(num_tasks, TASK_FIELDS.value, dtype=torch.int64, device=device),
            torch.empty(size, num_words * MASK_BITS.value, dtype=torch.int32, device=device),
            torch.empty(size, num_words + 1, dtype=torch.int64, device=device),
            torch.empty(size, SEQUENCE_FIELDS.value, dtype=torch.int64, device=device),
            torch.empty(1, dtype=torch.int64, device=device),
        )


class TritonBatch:
    """Padding tokens belong to no task, and write to `padding_slot`."""

    def __init__(self, buffers: Buffers, tiling: Tiling, size: int, num_logits: int, padding_slot: int) -> None:
        self.tokens, self.positions, self.slot_mapping, logit_rows, *splits = buffers.columns[:, :size]
        self.logit_rows = logit_rows[:num_logits]
        # A token has 0 splits if it is padding. With several, it has a part of attention's scratch memory for each.
        self.num_splits, self.first_parts = splits
        self.paths, self.tree_masks = buffers.paths, buffers.tree_masks
        self.sequences, self.num_sequences = buffers.sequences, buffers.num_sequences
        self.tiling = tiling
        self.adapters = TokenAdapters(size, buffers.columns.device)

        tiles, counts = zip(*tiling.count_tasks(size), strict=True)
        tasks = buffers.tasks[: sum(counts)].split_with_sizes(counts)
        self.tasks: list[tuple[Tile, Tensor]] = list(zip(tiles, tasks, strict=True))
        self.num_parts = sum(tile.count_parts(size) for tile in tiles)

        has_prefill, prefill = len(tiles) > 1, tiling.prefill or tiling.decode
        self._outputs = buffers.columns, buffers.tasks, self.paths, self.tree_masks, self.sequences, self.num_sequences
        self._bounds = (
            size,
            buffers.columns.shape[1],
            buffers.paths.shape[1],
            padding_slot,
            tiling.min_prefill if has_prefill else size + 1,
            counts[0],
            counts[-1],
            tiling.decode.count_parts(size),
            tiling.decode.num_tokens,
            prefill.num_tokens,
            tiling.decode.extra_splits,
            prefill.extra_splits,
            limits.MIN_SPLIT,
            tiling.split_size,
        )

    def fill(self, batch: ForwardBatch) -> None:
        """Queues one launch. The tasks point into the batch's block tables, which are not copied."""
        self.adapters.fill(batch)
        num_sequences = batch.sequences.shape[0]
        plan_batch[num_sequences + 1, len(self.tasks)](
            batch.tokens.contiguous(),
            batch.positions.contiguous(),
            batch.slot_mapping.contiguous(),
            batch.logit_rows.contiguous(),
            batch.sequences.contiguous(),
            batch.parents,
            batch.block_tables,
            *self._outputs,
            batch.tokens.shape[0],
            batch.logit_rows.shape[0],
            num_sequences,
            batch.parents.stride(0),
            batch.block_tables.stride(0),
            *self._bounds,
        )
