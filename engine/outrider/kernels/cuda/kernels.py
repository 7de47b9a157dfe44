"""The decoder's operations on Triton kernels and torch's matrix product."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import next_power_of_2

from outrider.kernels.cuda import attention, rowwise
from outrider.kernels.cuda.batch_metadata import TritonBatch
from outrider.kernels.cuda.delta_net import run_delta_net
from outrider.kernels.cuda.lora import add_updates
from outrider.kernels.cuda.moe.mixture import mix_experts
from outrider.kernels.cuda.quantized.linear import QuantizedLinear
from outrider.kernels.cuda.tiling import Tiling
from outrider.kernels.reference.kernels import TensorKernels
from outrider.kernels.reference.kv_cache import TorchLayerCache, split_layer
from outrider.kernels.reference.packing import TorchLinear
from outrider.models.config import Activation
from outrider.models.kv_cache import HiddenStateCache, StateLayerCache
from outrider.models.lora_stack import LoraStack
from outrider.models.ops import AttentionLayer, DeltaNetLayer, MoeLayer
from outrider.models.sharding import Shard

_COMBINED_ROWS = 32  # splits times query heads, that a program merges at once
_NO_WINDOW = 1 << 30
_GATED_PIECE = 1024


class PendingLogits(NamedTuple):
    """The output layer runs after the graph, so that it takes only the rows that need logits."""

    layer: Callable[..., Tensor]
    states: Sequence[Tensor]

    def compute(self, num_rows: int) -> Tensor:
        return self.layer(*[each[:num_rows] for each in self.states])


@dataclass
class _Residual:
    """The residual stream, in fp32, with an addition that waits to be fused into the next norm."""

    values: Tensor
    update: Tensor | None = None


def _materialize(x: Tensor | _Residual) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return x.values if x.update is None else x.values + x.update


class TritonKernels(TensorKernels):
    """The residual stream is float32. All other activations are in the weights' type."""

    def __init__(self, shard: Shard, dtype: torch.dtype) -> None:
        super().__init__(shard)
        self._dtype = dtype

    def embed(self, batch: TritonBatch, table: Tensor | QuantizedLinear) -> Tensor:
        if isinstance(table, QuantizedLinear):
            return table.embed(batch.tokens)
        return table.index_select(0, batch.tokens).float()

    def linear(self, x: Any, weight: TorchLinear) -> Tensor:
        return self.multiply(_materialize(x), weight)

    def multiply(self, x: Tensor, weight: TorchLinear) -> Tensor:
        return weight.multiply(x)

    def add_lora(
        self, batch: TritonBatch, x: Any, output: Tensor, stack: LoraStack, *, logit_rows_only: bool
    ) -> Tensor:
        logit_rows = batch.logit_rows if logit_rows_only else None
        return add_updates(batch.adapters.numbers, logit_rows, _materialize(x), output, stack)

    def scale(self, x: Any, factor: float) -> Tensor:
        return _materialize(x) * factor

    def add_branches(self, left: Tensor, right: Tensor) -> Tensor:
        return (left + right).to(self._dtype)

    def add(self, residual: Any, update: Tensor) -> _Residual:
        return _Residual(_materialize(residual).float(), update)

    def rms_norm(self, x: Any, weight: Tensor, epsilon: float) -> Tensor:
        residual = x if isinstance(x, _Residual) else _Residual(x)
        values, update = residual.values, residual.update
        output = torch.empty_like(values, dtype=self._dtype)
        total = values if update is None else torch.empty_like(values)
        sizes = {"WIDTH": len(weight), "PADDED": next_power_of_2(len(weight)), "ADDS": update is not None}
        rowwise.add_and_norm[len(values),](
            values, output if update is None else update, total, weight, output, epsilon, **sizes, num_warps=8
        )
        residual.values, residual.update = total, None
        return output

    def moe(self, x: Tensor, router_logits: Tensor, layer: MoeLayer) -> Tensor:
        return mix_experts(self, x, router_logits, layer)

    def gated(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        num_tokens, width = len(gate_and_up), gate_and_up.shape[1] // 2
        output = gate_and_up.new_empty(num_tokens, width)
        rowwise.gated[num_tokens, triton.cdiv(width, _GATED_PIECE)](
            gate_and_up, output, width, _GATED_PIECE, *activation
        )
        return output

    def attention(self, batch: TritonBatch, qkv: Tensor, layer: AttentionLayer, cache: TorchLayerCache) -> Tensor:
        _rotate_and_store(batch, qkv, layer, cache)
        stored, pages = split_layer(cache)
        spec, num_tokens = layer.spec, len(qkv)
        sizes = {"HEADS": spec.num_heads, "KV_HEADS": spec.num_kv_heads, "DIM": spec.head_dim}
        sizes["PADDED_DIM"] = max(16, next_power_of_2(spec.head_dim))
        output = qkv.new_empty(num_tokens, spec.num_heads * spec.head_dim)
        parts = qkv.new_empty(batch.num_parts, spec.num_heads, spec.head_dim, dtype=torch.float32)
        part_weights = parts.new_empty(batch.num_parts, spec.num_heads, 2)  # the peak score, and the total weight
        for tile, tasks in batch.tasks:
            self._attend(
                (spec.num_kv_heads, len(tasks)),
                batch.tiling,
                int(pages is not None),
                qkv,
                stored,
                pages,
                output,
                parts,
                part_weights,
                tasks,
                batch.positions,
                batch.paths,
                batch.tree_masks,
                layer.sinks,
                spec.attention_scale * math.log2(math.e),
                spec.sliding_window or _NO_WINDOW,
                batch.paths.shape[1],
                QUERIES=tile.num_queries,
                KEYS=batch.tiling.num_keys,
                NEW_KV_HEADS=spec.num_new_kv_heads,
                CAP=spec.attention_cap and spec.attention_cap * math.log2(math.e),
                num_warps=tile.num_warps,
                **sizes,
            )
        sizes["PADDED_GROUP"] = next_power_of_2(spec.num_heads // spec.num_kv_heads)
        grid = spec.num_kv_heads, num_tokens
        self._combine(grid, output, parts, part_weights, batch.num_splits, batch.first_parts, layer.sinks, **sizes)
        return output

    def delta_net(self, batch: TritonBatch, inputs: Tensor, layer: DeltaNetLayer, cache: StateLayerCache) -> Tensor:
        return run_delta_net(batch, inputs, layer, cache)

    def output_layer(self, layer: Callable[..., Tensor], *states: Tensor) -> PendingLogits:
        return PendingLogits(layer, states)

    def select_logit_rows(self, batch: TritonBatch, x: Any) -> Tensor:
        return _materialize(x).index_select(0, batch.logit_rows)

    def store_hidden(self, batch: TritonBatch, x: Any, cache: HiddenStateCache) -> None:
        cache.tensor.index_copy_(0, batch.slot_mapping, _materialize(x).to(cache.tensor.dtype))

    def load_hidden(self, batch: TritonBatch, cache: HiddenStateCache) -> Tensor:
        return cache.tensor.index_select(0, batch.slot_mapping).float()

    def _attend(
        self, grid: tuple[int, int], tiling: Tiling, extra_stages: int, *arguments: Any, **options: Any
    ) -> None:
        """The block table, the keys and the products take a stage each, and so does a map to pages."""
        attention.attend[grid](*arguments, **options, num_stages=3 + extra_stages)

    def _combine(self, grid: tuple[int, int], *arguments: Any, **options: Any) -> None:
        attention.combine[grid](*arguments, **options, AT_ONCE=max(1, _COMBINED_ROWS // options["PADDED_GROUP"]))


def _rotate_and_store(batch: TritonBatch, qkv: Tensor, layer: AttentionLayer, cache: TorchLayerCache) -> None:
    spec = layer.spec
    rowwise.rotate_and_store[len(qkv),](
        qkv,
        *split_layer(cache),
        layer.rope_table,
        layer.head_norms,
        layer.query_factors,
        batch.positions,
        batch.slot_mapping,
        layer.norm_epsilon,
        HEADS=spec.num_heads,
        KV_HEADS=spec.num_new_kv_heads,
        NORMED_HEADS=0 if layer.head_norms is None else len(layer.head_norms) // spec.head_dim,
        HALF=spec.head_dim // 2,
        ROTATED_PAIRS=0 if layer.rope_table is None else layer.rope_table.shape[1] // 2,
        PADDED_HEADS=next_power_of_2(spec.num_heads + 2 * spec.num_new_kv_heads),
        PADDED_HALF=next_power_of_2(spec.head_dim // 2),
        num_warps=8,
    )
