"""Gated DeltaNet in plain torch. `StateLayerCache` says what the cache holds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from outrider.core.block_manager import BLOCK_SIZE
from outrider.models.kv_cache import StateLayerCache, find_page_slots
from outrider.models.ops import DeltaNetLayer

L2_EPSILON = 1e-6


def run_sequence(
    layer: DeltaNetLayer,
    cache: StateLayerCache,
    cache_slots: Tensor,
    first_slot: int,
    tree_start: int,
    parents: Sequence[int],
) -> Tensor:
    """Returns the outputs from `first_slot` on. The cache already has the inputs of all of `cache_slots`."""
    pages = cache.state_pages[cache_slots[::BLOCK_SIZE] // BLOCK_SIZE].tolist()
    saved = [block for block in range(min(first_slot, tree_start) // BLOCK_SIZE) if pages[block] > 0]
    start = (saved[-1] + 1) * BLOCK_SIZE if saved else 0
    state = cache.states[pages[saved[-1]] - 1].clone() if saved else cache.states.new_zeros(cache.states.shape[1:])

    def find_previous(slot: int) -> int:
        return slot - 1 if slot < tree_start else tree_start + parents[slot - tree_start]  # ROOT is -1

    slots = range(start, len(cache_slots))
    histories = [list(slots)]
    while len(histories) < layer.spec.num_taps:
        histories.append([find_previous(slot) for slot in histories[-1]])
    tokens = _prepare(layer, cache, cache_slots, torch.tensor(histories, device=cache_slots.device))

    last_children = {find_previous(slot): slot for slot in slots}
    states, outputs = {start - 1: state}, []
    for slot, query, key, value, decay, beta in zip(slots, *tokens, strict=True):
        previous = find_previous(slot)
        state = states.pop(previous).mul_(decay) if last_children[previous] == slot else states[previous] * decay
        state.addcmul_(key.mT, beta * (value - key @ state))
        if slot in last_children:
            states[slot] = state
        if slot < tree_start and slot % BLOCK_SIZE == BLOCK_SIZE - 1 and (page := pages[slot // BLOCK_SIZE]) < 0:
            cache.states[-1 - page] = state
        if slot >= first_slot:
            outputs.append(query @ state)
    read = torch.stack(outputs) * layer.spec.key_dim**-0.5
    return functional.rms_norm(read, read.shape[-1:], layer.norm, layer.norm_epsilon).flatten(1)


def _prepare(layer: DeltaNetLayer, cache: StateLayerCache, cache_slots: Tensor, histories: Tensor) -> list[Tensor]:
    """`histories` is [num_taps, tokens]: the tokens' slots, their parents' and so on, negative before the first slot.

    Returns their queries, keys, values, decays and betas, each as [tokens, num_value_heads, 1, width].
    """
    spec, key_size = layer.spec, layer.spec.num_key_heads * layer.spec.key_dim
    rows = find_page_slots(cache.window_pages, cache_slots[histories.clamp(min=0)])
    mixed = layer.taps.new_zeros(histories.shape[1], spec.conv_width)
    for taps, own_rows, slots in zip(layer.taps.flip(0), rows, histories, strict=True):
        mixed.addcmul_(cache.inputs[own_rows, : spec.conv_width].masked_fill_(slots[:, None] < 0, 0), taps)
    heads, values = functional.silu(mixed).tensor_split([2 * key_size], 1)
    heads = heads.reshape(-1, 2, spec.num_key_heads, spec.key_dim)
    heads = heads * (heads.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()
    queries, keys = heads.repeat_interleave(spec.num_value_heads // spec.num_key_heads, 2).unbind(1)
    b, a = cache.inputs[rows[0], spec.conv_width :].float().chunk(2, 1)
    decays = (-layer.decay_rates * functional.softplus(a + layer.step_biases)).exp()
    return [
        each.reshape(len(mixed), spec.num_value_heads, 1, -1) for each in (queries, keys, values, decays, b.sigmoid())
    ]
