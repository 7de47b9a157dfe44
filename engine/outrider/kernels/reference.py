"""The torch back end: the reference for the others, and what runs where they cannot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from outrider.core.batch import ForwardBatch
from outrider.core.block_manager import BLOCK_SIZE
from outrider.models.config import ModelConfig
from outrider.models.ops import Kernels
from outrider.models.sharding import WHOLE, Shard
from outrider.sampling.sampler import Row, as_rows


@dataclass(frozen=True)
class _Context:
    """What one segment's rows attend to."""

    rows: slice
    slot_mapping: Tensor
    masks: dict[int | None, Tensor]  # by sliding window


class TorchKernels(Kernels):
    """Products and the cache use `dtype`; everything between them is fp32, as in the native kernels."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype, shard: Shard = WHOLE) -> None:
        super().__init__(shard.narrow(config))
        self._shard = shard
        self._device = device
        self._dtype = dtype

    def prepare_matrix(self, parts: Sequence[Tensor], bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        weight = torch.cat(list(parts)).to(self._device, self._dtype)
        return weight, None if bias is None else self.prepare_embedding(bias)

    def prepare_embedding(self, table: Tensor) -> Tensor:
        return table.to(self._device, self._dtype, copy=True)

    def prepare_floats(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def allocate_cache(self, num_blocks: int) -> None:
        config = self.config
        shape = (config.num_layers, num_blocks * BLOCK_SIZE, 2 * config.num_kv_heads, config.head_dim)
        self._cache = torch.empty(shape, device=self._device, dtype=self._dtype)

    def copy_cache_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._cache[:, self._indices(destinations)] = self._cache[:, self._indices(sources)]

    def create_table(self, width: int) -> Tensor:
        return torch.empty(self._cache.shape[1], width, device=self._device, dtype=torch.bfloat16)

    def copy_table_rows(self, table: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> None:
        table[self._indices(destinations)] = table[self._indices(sources)]

    def read_table(self, table: Tensor, slots: Sequence[int]) -> Tensor:
        return table[self._indices(slots)].cpu()

    def run(self, forward: Callable[[], Tensor], batch: ForwardBatch) -> Sequence[Row]:
        self._tokens = self._indices(batch.tokens)
        self._positions = self._indices(batch.positions)
        self._cache_slots = self._indices(batch.slot_mapping)
        self._logit_rows = self._indices(batch.logit_rows)
        self._contexts = []
        row = 0
        for sequence in batch.sequences:
            slots = self._indices(sequence.blocks)[:, None] * BLOCK_SIZE + self._indices(range(BLOCK_SIZE))
            masks = {
                window: torch.from_numpy(sequence.visibility(window)).to(self._device)
                for window in set(self.config.windows)
            }
            rows = slice(row, row + len(sequence.tokens))
            self._contexts.append(_Context(rows, slots.flatten()[: sequence.end_slot], masks))
            row = rows.stop
        with torch.no_grad():
            return as_rows(forward().cpu().numpy())

    def sum_over_ranks(self, rows: Tensor) -> Tensor:
        if self._shard.size > 1:
            dist.all_reduce(rows)
        return rows

    def join_over_ranks(self, rows: Tensor, width: int) -> Tensor:
        if self._shard.size == 1:
            return rows
        pieces = [torch.empty_like(rows) for _ in range(self._shard.size)]
        if len(rows):
            dist.all_gather(pieces, rows)
        return torch.cat(pieces, 1)[:, :width].contiguous()

    def embed(self, table: Tensor) -> Tensor:
        return table[self._tokens].float()

    def keep(self, rows: Tensor, table: Tensor) -> None:
        table[self._cache_slots] = rows.to(table.dtype)

    def recall(self, table: Tensor) -> Tensor:
        return table[self._cache_slots].float()

    def join(self, rows: Tensor, other: Tensor) -> Tensor:
        return torch.cat([rows, other], 1)

    def linear(self, rows: Tensor, matrix: tuple[Tensor, Tensor | None]) -> Tensor:
        return functional.linear(rows.to(self._dtype), *matrix).float()

    def add(self, rows: Tensor, other: Tensor) -> Tensor:
        return rows + other

    def rms_norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(rows, rows.shape[-1:], weight, self.config.norm_epsilon)

    def gated_silu(self, gate_and_value: Tensor) -> Tensor:
        gate, value = gate_and_value.chunk(2, dim=-1)
        return functional.silu(gate) * value

    def head_norm(self, qkv: Tensor, weight: Tensor) -> None:
        heads = self._query_and_key_heads(qkv)
        normalized = functional.rms_norm(heads, heads.shape[-1:], eps=self.config.norm_epsilon)
        heads.copy_(normalized * weight.view(heads.shape[1:]))

    def rotate(self, qkv: Tensor, table: Tensor) -> None:
        heads = self._query_and_key_heads(qkv)
        low, high = heads.chunk(2, dim=-1)
        cos, sin = table[self._positions, None].chunk(2, dim=-1)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))

    def attention(self, qkv: Tensor, layer: int) -> Tensor:
        heads = qkv.to(self._dtype).view(len(qkv), -1, self.config.head_dim)
        queries, cache = heads[:, : self.config.num_heads], self._cache[layer]
        cache[self._cache_slots] = heads[:, self.config.num_heads :]
        outputs = []
        for context in self._contexts:
            keys, values = cache[context.slot_mapping].transpose(0, 1)[None].chunk(2, dim=1)
            mask = context.masks[self.config.windows[layer]]
            own_queries = queries[context.rows].transpose(0, 1)[None]
            output = functional.scaled_dot_product_attention(own_queries, keys, values, mask, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows[self._logit_rows]

    def _query_and_key_heads(self, qkv: Tensor) -> Tensor:
        return qkv.view(len(qkv), -1, self.config.head_dim)[:, : self.config.num_heads + self.config.num_kv_heads]

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)
