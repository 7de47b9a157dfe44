"""Gated DeltaNet in plain torch, one token at a time. `StateLayerCache` says what the cache holds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from outrider.core.block_manager import BLOCK_SIZE
from outrider.models.kv_cache import StateLayerCache
from outrider.models.ops import DeltaNetLayer
from outrider.tree import ROOT

L2_EPSILON = 1e-6


def find_inputs(cache: StateLayerCache, cache_slots: Tensor) -> Tensor:
    """Returns the rows of `cache.inputs` for slots of the whole cache."""
    return cache.window_pages[cache_slots // BLOCK_SIZE] * BLOCK_SIZE + cache_slots % BLOCK_SIZE


def run_sequence(
    layer: DeltaNetLayer,
    cache: StateLayerCache,
    cache_slots: Tensor,
    first_slot: int,
    tree_start: int,
    parents: Sequence[int],
) -> Tensor:
    """Returns the outputs from `first_slot` on. The cache already has the inputs of all of `cache_slots`."""
    spec, rows = layer.spec, find_inputs(cache, cache_slots)
    pages = cache.state_pages[cache_slots[::BLOCK_SIZE] // BLOCK_SIZE].tolist()
    saved = [block for block in range(min(first_slot, tree_start) // BLOCK_SIZE) if pages[block] > 0]
    start = (saved[-1] + 1) * BLOCK_SIZE if saved else 0
    first_state = cache.states[pages[saved[-1]] - 1] if saved else cache.states.new_zeros(cache.states.shape[1:])

    def find_previous(slot: int) -> int:
        is_child = slot >= tree_start and parents[slot - tree_start] != ROOT
        return tree_start + parents[slot - tree_start] if is_child else min(slot, tree_start) - 1

    states, outputs = {start - 1: first_state}, []
    for slot in range(start, len(rows)):
        history = [slot]
        while len(history) < spec.num_taps and (previous := find_previous(history[0])) >= 0:
            history.insert(0, previous)
        before = states.pop(slot - 1) if slot < tree_start else states[find_previous(slot)]
        states[slot], output = _step(layer, before, cache.inputs[rows[history]].float())
        if slot < tree_start and slot % BLOCK_SIZE == BLOCK_SIZE - 1 and (page := pages[slot // BLOCK_SIZE]) < 0:
            cache.states[-1 - page] = states[slot]
        outputs.append(output)
    read = torch.stack(outputs[first_slot - start :])
    return functional.rms_norm(read, read.shape[-1:], layer.norm, layer.norm_epsilon).flatten(1)


def _step(layer: DeltaNetLayer, state: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """`history` is the inputs of the token's last ancestors, then its own. Returns the new state, and its reading."""
    spec, key_size = layer.spec, layer.spec.num_key_heads * layer.spec.key_dim
    mixed = functional.silu((history[:, : spec.conv_width] * layer.taps[-len(history) :]).sum(0))
    heads = mixed[: 2 * key_size].view(2, spec.num_key_heads, spec.key_dim, 1)
    heads = heads * (heads.square().sum(2, keepdim=True) + L2_EPSILON).rsqrt()
    query, key = heads.repeat_interleave(spec.num_value_heads // spec.num_key_heads, 1)
    value = mixed[2 * key_size :].view(spec.num_value_heads, 1, spec.value_dim)
    b, a = history[-1, spec.conv_width :].chunk(2)
    state = state * (-layer.decay_rates * functional.softplus(a + layer.step_biases)).exp()[:, None, None]
    state = state + key * (b.sigmoid()[:, None, None] * (value - key.mT @ state))
    return state, (query.mT @ state)[:, 0] * spec.key_dim**-0.5
