"""Launches Gated DeltaNet: it stores the tokens' inputs, runs the recurrence, and normalizes what that reads."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from outrider.core.block_manager import BLOCK_SIZE
from outrider.kernels.cuda.batch_metadata import TritonBatch
from outrider.kernels.cuda.delta_net_recurrence import run_recurrence
from outrider.models.kv_cache import StateLayerCache
from outrider.models.ops import DeltaNetLayer

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_STORED_PIECE = 1024
_SLICE_CELLS = 4096  # of a state. A program holds three such slices in registers.
_SEQUENCES_AT_ONCE = 64  # a graph cannot know how many there are, and a program without work still takes time


def run_delta_net(batch: TritonBatch, inputs: Tensor, layer: DeltaNetLayer, cache: StateLayerCache) -> Tensor:
    spec, num_tokens = layer.spec, len(inputs)
    store_inputs[num_tokens, cdiv(spec.input_width, _STORED_PIECE)](
        inputs, cache.inputs, cache.window_pages, batch.slot_mapping, batch.num_splits, spec.input_width, _STORED_PIECE
    )
    reads = inputs.new_empty(num_tokens, spec.num_value_heads * spec.value_dim, dtype=torch.float32)
    padded_key_dim, group_width = next_power_of_2(spec.key_dim), reads.shape[1] // spec.num_key_heads
    columns = min(max(1, _SLICE_CELLS // padded_key_dim), next_power_of_2(group_width))
    run_recurrence[cdiv(group_width, columns), spec.num_key_heads, min(num_tokens, _SEQUENCES_AT_ONCE)](
        cache.inputs,
        cache.states,
        cache.window_pages,
        cache.state_pages,
        layer.taps,
        layer.decay_rates,
        layer.step_biases,
        reads,
        batch.sequences,
        batch.num_sequences,
        batch.positions,
        batch.paths,
        batch.paths.shape[1],
        KEY_HEADS=spec.num_key_heads,
        VALUE_HEADS=spec.num_value_heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        TAPS=spec.num_taps,
        PADDED_KEY_DIM=padded_key_dim,
        COLUMNS=columns,
    )
    output = torch.empty_like(reads, dtype=inputs.dtype)
    heads = min(next_power_of_2(spec.num_value_heads), 8)
    norm_reads[num_tokens, cdiv(spec.num_value_heads, heads)](
        reads,
        layer.norm,
        output,
        batch.num_splits,
        layer.norm_epsilon,
        HEADS=spec.num_value_heads,
        DIM=spec.value_dim,
        HEADS_AT_ONCE=heads,
        PADDED_DIM=next_power_of_2(spec.value_dim),
    )
    return output


@triton.jit
def store_inputs(inputs, stored, window_pages, slot_mapping, num_splits, WIDTH: tl.constexpr, PIECE: tl.constexpr):
    """A padding token stores nothing, since its block has no page."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    if tl.load(num_splits + token) > 0:
        slot, inside = tl.load(slot_mapping + token), columns < WIDTH
        row = tl.load(window_pages + slot // _BLOCK_SIZE) * _BLOCK_SIZE + slot % _BLOCK_SIZE
        tl.store(stored + row * WIDTH + columns, tl.load(inputs + token * WIDTH + columns, inside), inside)


@triton.jit
def norm_reads(
    reads,
    weight,
    output,
    num_splits,
    epsilon,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """A padding token gets zeros."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM)[None, :]
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    places, inside = (token * HEADS + heads) * DIM + columns, (heads < HEADS) & (columns < DIM)
    values = tl.where(tl.load(num_splits + token) > 0, tl.load(reads + places, inside, 0.0), 0.0)
    scales = tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
    tl.store(output + places, values * scales * tl.load(weight + columns, columns < DIM, 0.0), inside)
