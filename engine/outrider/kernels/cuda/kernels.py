"""The model's operations on Triton kernels and torch's matrix product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import next_power_of_2

from outrider.core.batch import ForwardBatch
from outrider.core.block_manager import BLOCK_SIZE
from outrider.kernels.cuda import attention, rowwise
from outrider.kernels.cuda.batch_metadata import TILE_FIELDS, TILE_QUERIES, BatchMetadata, count_tiles, encode, upload
from outrider.kernels.cuda.graphs import CAPACITY, Graphs, find_bucket
from outrider.kernels.cuda.sampler import sample
from outrider.kernels.reference import TorchKernels
from outrider.models.config import ModelConfig
from outrider.models.sharding import WHOLE, Shard
from outrider.sampling.sampler import Row

_TILE_KEYS = 64
_MAX_SPLITS = 16
_PROGRAMS_PER_PROCESSOR = 8
_NO_WINDOW = 1 << 30
_SILU_PIECE = 1024


@dataclass
class _Residual:
    """The residual stream, in fp32, with an addition that waits to be fused into the next norm."""

    values: Tensor
    update: Tensor | None = None


def _settled(rows: Tensor | _Residual) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    return rows.values if rows.update is None else rows.values + rows.update


class TritonKernels(TorchKernels):
    """Between the residual stream's additions, rows are in the weights' type. The cache is laid out as torch's."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype, shard: Shard = WHOLE) -> None:
        super().__init__(config, device, dtype, shard)
        self._group = config.num_heads // config.num_kv_heads
        self._processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
        )
        self._weights: list[Tensor] = []
        self._graphs: Graphs | None = None
        self._head_norm: Tensor | None = None

    def sharing_cache(self) -> Self:
        twin = super().sharing_cache()
        twin._weights, twin._graphs = [], None
        return twin

    def adopt_weights(self, twin: Self) -> bool:
        torch._foreach_copy_(self._weights, twin._weights)
        return True

    def prepare_matrix(self, parts: Sequence[Tensor], bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        matrix = super().prepare_matrix(parts, bias)
        self._weights.append(matrix[0])
        return matrix

    def prepare_embedding(self, table: Tensor) -> Tensor:
        self._weights.append(super().prepare_embedding(table))
        return self._weights[-1]

    def prepare_floats(self, values: Tensor) -> Tensor:
        self._weights.append(super().prepare_floats(values))
        return self._weights[-1]

    def allocate_cache(self, num_blocks: int) -> None:
        self._graphs = None  # they hold the old cache's address
        super().allocate_cache(num_blocks + 1)
        self._spare_slot = num_blocks * BLOCK_SIZE

    def run(self, forward: Callable[[], Tensor], batch: ForwardBatch) -> Sequence[Row]:
        num_rows, num_logits = len(batch.tokens), len(batch.logit_rows)
        describe = partial(encode, group=self._group, spare_slot=self._spare_slot)

        def run_plan(array: Tensor, size: int, num_logits: int | None = None) -> Tensor:
            plan = BatchMetadata.view(array, size, self._group)
            self._plan = plan._replace(logit_rows=plan.logit_rows[:num_logits])
            return forward()

        with torch.no_grad():
            if (
                self.is_reused
                and (bucket := find_bucket(num_rows))
                and len(plan := describe(batch, bucket)) <= CAPACITY
            ):
                self._graphs = self._graphs or Graphs(self._device, run_plan, partial(describe, ForwardBatch([])))
                logits = self._graphs.replay(plan, bucket)
            else:
                logits = run_plan(upload(describe(batch, num_rows), self._device), num_rows, max(1, num_logits))
            return sample(logits[:num_logits], batch) if self._shard.rank == 0 else []

    def embed(self, table: Tensor) -> Tensor:
        return table.index_select(0, self._plan.tokens).float()

    def keep(self, rows: Any, table: Tensor) -> None:
        table.index_copy_(0, self._plan.slot_mapping.long(), _settled(rows).to(table.dtype))

    def recall(self, table: Tensor) -> Tensor:
        return table.index_select(0, self._plan.slot_mapping).float()

    def linear(self, rows: Tensor, matrix: tuple[Tensor, Tensor | None]) -> Tensor:
        return functional.linear(rows.to(self._dtype), *matrix)

    def add(self, rows: Any, other: Tensor) -> Any:
        return _Residual(_settled(rows).float(), other)

    def rms_norm(self, rows: Any, weight: Tensor) -> Tensor:
        residual = rows if isinstance(rows, _Residual) else _Residual(rows)
        values, update = residual.values, residual.update
        output, total = (
            torch.empty_like(values, dtype=self._dtype),
            values if update is None else torch.empty_like(values),
        )
        sizes = {"WIDTH": len(weight), "PADDED": next_power_of_2(len(weight)), "ADDS": update is not None}
        rowwise.add_and_norm[len(values),](
            values,
            output if update is None else update,
            total,
            weight,
            output,
            self.config.norm_epsilon,
            **sizes,
            num_warps=8,
        )
        residual.values, residual.update = total, None
        return output

    def gated_silu(self, gate_and_value: Tensor) -> Tensor:
        num_rows, width = len(gate_and_value), gate_and_value.shape[1] // 2
        output = gate_and_value.new_empty(num_rows, width)
        rowwise.gated_silu[num_rows, triton.cdiv(width, _SILU_PIECE)](gate_and_value, output, width, _SILU_PIECE)
        return output

    def head_norm(self, qkv: Tensor, weight: Tensor) -> None:
        """Left to `attention`, as `rotate` is, which does both while it stores the keys."""
        self._head_norm = weight

    def rotate(self, qkv: Tensor, table: Tensor) -> None:
        self._rotary_table = table

    def attention(self, qkv: Tensor, layer: int) -> Tensor:
        self._rotate_and_store(qkv, layer)
        config, plan, num_rows = self.config, self._plan, len(qkv)
        dims = {"DIM": config.head_dim, "PADDED_DIM": max(16, next_power_of_2(config.head_dim))}
        # A graph cannot depend on the contexts' lengths, so a small pass always splits them, to fill the device.
        wanted = _PROGRAMS_PER_PROCESSOR * self._processors // (num_rows * config.num_kv_heads)
        splits = min(_MAX_SPLITS, next_power_of_2(max(1, wanted)))
        output = qkv.new_empty(num_rows, config.num_heads * config.head_dim)
        parts = qkv.new_empty(num_rows, config.num_heads, splits, config.head_dim, dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:3])
        attention.attend[count_tiles(num_rows, self._group), config.num_kv_heads, splits](
            qkv,
            self._cache[layer],
            parts if splits > 1 else output,
            log_totals,
            plan.tiles,
            plan.positions,
            plan.entries,
            plan.ragged,
            config.head_dim**-0.5,
            config.windows[layer] or _NO_WINDOW,
            HEADS=config.num_heads,
            KV_HEADS=config.num_kv_heads,
            QUERIES=TILE_QUERIES,
            KEYS=_TILE_KEYS,
            SPLITS=splits,
            BLOCK_SIZE=BLOCK_SIZE,
            TILE_FIELDS=TILE_FIELDS,
            num_stages=2,
            **dims,
        )
        if splits > 1:
            attention.combine[num_rows * config.num_heads,](parts, log_totals, output, SPLITS=splits, **dims)
        return output

    def keep_logit_rows(self, rows: Any) -> Tensor:
        return _settled(rows).index_select(0, self._plan.logit_rows)

    def _rotate_and_store(self, qkv: Tensor, layer: int) -> None:
        config = self.config
        rowwise.rotate_and_store[len(qkv),](
            qkv,
            self._cache[layer],
            self._rotary_table,
            self._rotary_table if self._head_norm is None else self._head_norm,
            self._plan.positions,
            self._plan.slot_mapping,
            config.norm_epsilon,
            HEADS=config.num_heads,
            KV_HEADS=config.num_kv_heads,
            HALF=config.head_dim // 2,
            PADDED_HEADS=next_power_of_2(config.num_heads + 2 * config.num_kv_heads),
            PADDED_HALF=next_power_of_2(config.head_dim // 2),
            NORMS=self._head_norm is not None,
            num_warps=8,
        )

    def _indices(self, values: Sequence[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)
