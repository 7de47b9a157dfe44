"""The decoder's operations in plain torch."""

from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from outrider.core.batch import ForwardBatch, Ints, SequenceField, find_slots
from outrider.kernels.reference.delta_net import run_sequence
from outrider.kernels.reference.kv_cache import TorchLayerCache, split_layer
from outrider.kernels.reference.lora import add_updates
from outrider.kernels.reference.moe import mix_experts
from outrider.kernels.reference.packing import TorchLinear
from outrider.models.config import Activation
from outrider.models.kv_cache import HiddenStateCache, StateLayerCache, find_page_slots
from outrider.models.lora_stack import LoraStack
from outrider.models.ops import AttentionLayer, DeltaNetLayer, Kernels, MoeLayer
from outrider.models.sharding import Shard
from outrider.tree import ROOT


class TorchBatch:
    """A ForwardBatch as tensors."""

    def __init__(self, batch: ForwardBatch, device: torch.device) -> None:
        indices = partial(torch.tensor, dtype=torch.long, device=device)
        self.tokens = indices(batch.tokens)
        self.positions = indices(batch.positions)
        self.slot_mapping = indices(batch.slot_mapping)
        self.logit_rows = indices(batch.logit_rows)
        self.adapters = None if batch.adapters is None else indices(batch.list_token_adapters())
        is_used = batch.sequences[:, SequenceField.NUM_TOKENS] > 0
        _, counts, first_slots, tree_starts, rows = batch.sequences[is_used].T.tolist()
        self.query_lengths: list[int] = counts
        self.trees = list(zip(first_slots, tree_starts, batch.parents[is_used].tolist(), strict=True))

        def build_masks(window: int | None) -> list[Tensor]:
            sequences = zip(first_slots, counts, tree_starts, batch.parents[is_used], strict=True)
            return [torch.from_numpy(_build_mask(*sequence, window)).to(device) for sequence in sequences]

        self.context_slots = [  # for each sequence: [context]
            indices(find_slots(batch.block_tables, row, np.arange(first_slot + count)))
            for row, first_slot, count in zip(rows, first_slots, counts, strict=True)
        ]
        self.masks = cache(build_masks)  # by sliding window, then for each sequence: [its tokens, context]


def _build_mask(first_slot: int, count: int, tree_start: int, parents: Ints, window: int | None) -> NDArray[np.bool_]:
    """Returns which of a sequence's last slots each of its tokens sees. Those before every window are left out."""
    token_slots, slot_positions = np.arange(first_slot, first_slot + count), np.arange(first_slot + count)
    visible = slot_positions <= token_slots[:, None]
    ancestry = np.eye(max(0, first_slot + count - tree_start), dtype=np.bool_)
    for node, parent in enumerate(parents[: len(ancestry)]):
        if parent != ROOT:
            ancestry[node] |= ancestry[parent]
    if num_tree_tokens := min(count, len(ancestry)):
        visible[-num_tree_tokens:, tree_start:] = ancestry[-num_tree_tokens:]
        slot_positions[tree_start:] = tree_start + ancestry.sum(axis=1) - 1
    if window is None:
        return visible
    visible &= slot_positions > slot_positions[token_slots, None] - window
    return visible[:, max(0, min(first_slot, tree_start) - window + 1) :].copy()


class TensorKernels(Kernels):
    """The operations that are the same on torch and on Triton."""

    def __init__(self, shard: Shard) -> None:
        self._num_ranks = shard.size

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return ((x.float() / cap).tanh() * cap).to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return x[:, start : start + width].contiguous()

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], 1)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._num_ranks > 1:
            dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        if self._num_ranks == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self._num_ranks)]
        if len(x):
            dist.all_gather(parts, x)
        return torch.cat(parts, 1)[:, :width].contiguous()


class TorchKernels(TensorKernels):
    """Matrix products and the cache use the weights' type. All else is float32, as in the native kernels."""

    def embed(self, batch: TorchBatch, table: Tensor) -> Tensor:
        return table[batch.tokens].float()

    def linear(self, x: Tensor, weight: TorchLinear) -> Tensor:
        return weight.multiply(x).float()

    def add_lora(
        self, batch: TorchBatch, x: Tensor, output: Tensor, stack: LoraStack, *, logit_rows_only: bool
    ) -> Tensor:
        if batch.adapters is None:
            return output
        return add_updates(batch.adapters[batch.logit_rows] if logit_rows_only else batch.adapters, x, output, stack)

    def add(self, residual: Tensor, update: Tensor) -> Tensor:
        return residual + update

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weight, epsilon)

    def gated(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        (gate, up), (slope, cubic, limit, offset) = gate_and_up.chunk(2, dim=-1), activation
        gate = gate.clamp(max=limit)
        return gate * (gate * (slope + cubic * gate * gate)).sigmoid() * (up.clamp(-limit, limit) + offset)

    def moe(self, x: Tensor, router_logits: Tensor, layer: MoeLayer) -> Tensor:
        return mix_experts(self, x, router_logits, layer)

    def delta_net(self, batch: TorchBatch, inputs: Tensor, layer: DeltaNetLayer, cache: StateLayerCache) -> Tensor:
        if not len(inputs):
            return inputs[:, : layer.spec.num_value_heads * layer.spec.value_dim]
        cache.inputs[find_page_slots(cache.window_pages, batch.slot_mapping)] = inputs.to(cache.inputs.dtype)
        sequences = zip(batch.context_slots, batch.trees, strict=True)
        return torch.cat([run_sequence(layer, cache, slots, *tree) for slots, tree in sequences])

    def attention(self, batch: TorchBatch, qkv: Tensor, layer: AttentionLayer, cache: TorchLayerCache) -> Tensor:
        spec, (stored, pages) = layer.spec, split_layer(cache)
        if not len(qkv):
            return qkv[:, : spec.num_heads * spec.head_dim]
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        _norm_and_rotate(heads, layer, batch.positions)
        heads = heads.to(stored.dtype)

        def find(slots: Tensor) -> Tensor:
            return slots if pages is None else find_page_slots(pages, slots)

        if spec.kv_source is None:
            stored[find(batch.slot_mapping)] = heads[:, spec.num_heads :]
        queries = torch.split(heads[:, : spec.num_heads], batch.query_lengths)
        sequences = zip(queries, batch.context_slots, batch.masks(spec.sliding_window), strict=True)
        return torch.cat(
            [_attend(own, stored[find(slots[-mask.shape[1] :])], mask, layer) for own, slots, mask in sequences]
        )

    def select_logit_rows(self, batch: TorchBatch, x: Tensor) -> Tensor:
        return x[batch.logit_rows]

    def store_hidden(self, batch: TorchBatch, x: Tensor, cache: HiddenStateCache) -> None:
        cache.tensor[batch.slot_mapping] = x.to(cache.tensor.dtype)

    def load_hidden(self, batch: TorchBatch, cache: HiddenStateCache) -> Tensor:
        return cache.tensor[batch.slot_mapping].float()


def _norm_and_rotate(heads: Tensor, layer: AttentionLayer, positions: Tensor) -> None:
    """In place, on all of `qkv`: [tokens, heads, head_dim]."""
    spec = layer.spec
    if layer.head_norms is not None:
        weights = layer.head_norms.view(-1, spec.head_dim)
        heads[:, : len(weights)] = (
            functional.rms_norm(heads[:, : len(weights)], [spec.head_dim], eps=layer.norm_epsilon) * weights
        )
    if layer.rope_table is not None:
        rotated = heads[:, : spec.num_heads + spec.num_new_kv_heads, : layer.rope_table.shape[1]]
        low, high = rotated.chunk(2, dim=-1)
        cos, sin = layer.rope_table[positions, None].chunk(2, dim=-1)
        rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
    if layer.query_factors is not None:
        heads[:, : spec.num_heads] *= layer.query_factors[positions, None, None]


def _attend(queries: Tensor, context: Tensor, mask: Tensor, layer: AttentionLayer) -> Tensor:
    """[tokens, num_heads, head_dim] and [context, 2 * num_kv_heads, head_dim] -> [tokens, num_heads * head_dim]."""
    spec, queries, (keys, values) = layer.spec, queries.transpose(0, 1), context.transpose(0, 1).chunk(2)
    if layer.sinks is None and spec.attention_cap is None:
        output = functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=spec.attention_scale, enable_gqa=True
        )
        return output[0].transpose(0, 1).flatten(1)
    # The scores are [KV heads, query heads of each, tokens, context].
    scores = (torch.unflatten(queries, 0, (len(keys), -1)) @ keys[:, None].mT).float() * spec.attention_scale
    if spec.attention_cap:
        scores = (scores / spec.attention_cap).tanh() * spec.attention_cap
    scores = scores.masked_fill(~mask, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        log_total = log_total.logaddexp(layer.sinks.view(len(keys), -1, 1, 1))
    return ((scores - log_total).exp().to(values.dtype) @ values[:, None]).permute(2, 0, 1, 3).flatten(1)
