"""Launches the kernels of `Kernels.add_lora`. No grid depends on which adapters a batch has, so a graph fits any."""

from functools import cached_property

import torch
from torch import Tensor
from triton import cdiv

from outrider.core.batch import ForwardBatch
from outrider.kernels.cuda import lora_kernels as kernels
from outrider.models.lora_stack import LoraStack


class TokenAdapters:
    """Each batch token's adapter, at a fixed address. A model without adapters never allocates or writes it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = size, device
        self._is_clear = True

    @cached_property
    def numbers(self) -> Tensor:
        return torch.zeros(self._size, dtype=torch.int32, device=self._device)

    def fill(self, batch: ForwardBatch) -> None:
        if not self._is_clear:
            self.numbers.zero_()
        self._is_clear = batch.adapters is None
        if batch.adapters is not None:
            kernels.spread_adapters[len(batch.sequences),](batch.sequences.contiguous(), batch.adapters, self.numbers)


def add_updates(adapters: Tensor, logit_rows: Tensor | None, x: Tensor, output: Tensor, stack: LoraStack) -> Tensor:
    """With `logit_rows`, x has a row for each of its first entries, which are indices into `adapters`."""
    (num_rows, in_features), (num_adapters, num_updates, _) = x.shape, stack.updates.shape
    if not num_rows:
        return output
    x, output = x.contiguous(), output.contiguous()
    num_splits, rank_tiles = cdiv(in_features, kernels.SPLIT_TERMS.value), cdiv(stack.max_rank, kernels.RANKS.value)
    sizes = {"UPDATES": num_updates, "SPLITS": num_splits, "MAX_RANK": rank_tiles * kernels.RANKS.value}
    shrunk = x.new_empty(num_rows, *sizes.values(), dtype=torch.float32)
    shared = shrunk, stack.weights, stack.updates, adapters, logit_rows, num_rows
    row_tiles, column_tiles = cdiv(num_rows, kernels.ROWS.value), cdiv(stack.max_width, kernels.COLUMNS.value)
    updates_in_tile = min(num_adapters - 1, kernels.ROWS.value, num_rows) * num_updates
    kernels.shrink_lora[row_tiles, rank_tiles * num_splits, updates_in_tile](x, *shared, in_features, **sizes)
    kernels.expand_lora[row_tiles, column_tiles, updates_in_tile](output, *shared, output.shape[1], **sizes)
    return output
