"""The Triton kernel for Gated DeltaNet's recurrence, which kernels/reference/delta_net.py defines.

One loop body takes prompts, replayed tokens and tree nodes, so a token's bits depend only on the inputs along its path.
"""

import triton
import triton.language as tl

from outrider.core.block_manager import BLOCK_SIZE
from outrider.kernels.cuda.planning import SEQUENCE_FIELDS
from outrider.kernels.reference.delta_net import L2_EPSILON

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_L2_EPSILON = tl.constexpr(L2_EPSILON)
_NO_SLOT = tl.constexpr(-2)


@triton.jit(do_not_specialize=["max_nodes"])
def run_recurrence(
    inputs,
    states,
    window_pages,
    state_pages,
    taps,
    decay_rates,
    step_biases,
    reads,
    sequences,
    num_sequences,
    positions,
    paths,
    max_nodes,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes some columns of the states of one key head's value heads, in one sequence after another."""
    KEY_SIZE: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_SIZE: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CONV_WIDTH: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    INPUT_WIDTH: tl.constexpr = CONV_WIDTH + 2 * VALUE_HEADS
    dims, in_group = tl.arange(0, PADDED_KEY_DIM), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, in_group < VALUE_SIZE // KEY_HEADS
    features, columns = tl.program_id(1) * KEY_DIM + dims, tl.program_id(1) * (VALUE_SIZE // KEY_HEADS) + in_group
    heads = columns // VALUE_DIM
    cells = states + (heads[None, :] * KEY_DIM + dims[:, None]) * VALUE_DIM + (columns % VALUE_DIM)[None, :]
    is_cell = is_dim[:, None] & is_column[None, :]
    rates, biases = tl.load(decay_rates + heads, is_column, 0.0), tl.load(step_biases + heads, is_column, 0.0)

    for index in range(tl.program_id(2), tl.load(num_sequences).to(tl.int32), tl.num_programs(2)):
        sequence = sequences + index * SEQUENCE_FIELDS
        first_token, first_slot = tl.load(sequence), tl.load(sequence + 2).to(tl.int32)
        end_slot = first_slot + tl.load(sequence + 1).to(tl.int32)
        tree_start = tl.minimum(tl.load(sequence + 3), end_slot).to(tl.int32)
        table = tl.load(sequence + 4).to(tl.pointer_type(tl.int64))
        start, page = _find_saved_state(state_pages, table, tl.minimum(first_slot, tree_start))
        state = tl.zeros([PADDED_KEY_DIM, COLUMNS], tl.float32)
        if page > 0:
            state = tl.load(cells + (page - 1) * (KEY_DIM * VALUE_SIZE), is_cell, 0.0)
        at_root, before, last_parent = state, state, tl.full([], _NO_SLOT, tl.int32)

        # The first turn takes all the committed tokens, and each further one takes a node.
        first_node = tl.maximum(first_slot, tree_start)
        for node in range(first_node - 1, end_slot):
            path = paths + (first_token + node - first_slot) * max_nodes
            first, last = start, tree_start - 1  # positions
            if node >= first_node:
                last = tl.load(positions + first_token + node - first_slot).to(tl.int32)
                first, parent = last, _find_slot(path, last - 1, tree_start)
                if parent == last_parent:
                    state = before
                elif (parent != node - 1) | (node == first_node):  # its parent's state is gone, so it is redone
                    state, first = at_root, tree_start
                last_parent = parent

            for position in range(first, last + 1):
                slot = _find_slot(path, position, tree_start)
                key, query = tl.zeros([PADDED_KEY_DIM], tl.float32), tl.zeros([PADDED_KEY_DIM], tl.float32)
                value = tl.zeros([COLUMNS], tl.float32)
                for tap in tl.static_range(TAPS):
                    earlier = position - (TAPS - 1 - tap)
                    earlier_slot = _find_slot(path, tl.maximum(earlier, 0), tree_start)
                    row = inputs + _find_row(window_pages, table, earlier_slot) * INPUT_WIDTH  # the last is its own
                    own_taps = taps + tap * CONV_WIDTH
                    query += _weigh(row, own_taps, features, is_dim, earlier >= 0)
                    key += _weigh(row, own_taps, KEY_SIZE + features, is_dim, earlier >= 0)
                    value += _weigh(row, own_taps, 2 * KEY_SIZE + columns, is_column, earlier >= 0)
                beta = tl.sigmoid(tl.load(row + CONV_WIDTH + heads, is_column, 0.0).to(tl.float32))
                time = tl.load(row + CONV_WIDTH + VALUE_HEADS + heads, is_column, 0.0).to(tl.float32) + biases
                key = _activate_and_norm(key)[:, None]

                before = state
                state *= tl.exp(-rates * _softplus(time))[None, :]
                state += key * (beta * (value * tl.sigmoid(value) - tl.sum(key * state, 0)))[None, :]

                if (slot >= first_slot) & ((slot < tree_start) | (slot == node)):
                    read = tl.sum(_activate_and_norm(query)[:, None] * state, 0) * KEY_DIM**-0.5
                    tl.store(reads + (first_token + slot - first_slot) * VALUE_SIZE + columns, read, is_column)
                if (slot < tree_start) & (slot % _BLOCK_SIZE == _BLOCK_SIZE - 1):
                    mark = tl.load(state_pages + tl.load(table + slot // _BLOCK_SIZE))
                    if mark < 0:
                        tl.store(cells + (-1 - mark) * (KEY_DIM * VALUE_SIZE), state, is_cell)
            if node < first_node:
                at_root = state


@triton.jit
def _find_saved_state(state_pages, table, end_slot):
    """Returns the slot after the latest saved state, and its entry of `state_pages`. With none, both are <= 0."""
    block, page = end_slot // _BLOCK_SIZE, tl.full([], 0, tl.int64)
    while (block > 0) & (page <= 0):
        page = tl.load(state_pages + tl.load(table + block - 1))
        block = tl.where(page > 0, block, block - 1)
    return block * _BLOCK_SIZE, page


@triton.jit
def _find_slot(path, position, tree_start):
    in_tree = position >= tree_start
    return tl.where(in_tree, tl.load(path + position - tree_start, in_tree, 0), position)


@triton.jit
def _find_row(window_pages, table, slot):
    return tl.load(window_pages + tl.load(table + slot // _BLOCK_SIZE)) * _BLOCK_SIZE + slot % _BLOCK_SIZE


@triton.jit
def _weigh(row, taps, columns, inside, exists):
    values = tl.load(row + columns, inside, 0.0).to(tl.float32)
    return tl.where(exists, values, 0.0) * tl.load(taps + columns, inside, 0.0)


@triton.jit
def _activate_and_norm(mixed):
    mixed *= tl.sigmoid(mixed)
    return mixed * tl.rsqrt(tl.sum(mixed * mixed) + _L2_EPSILON)


@triton.jit
def _softplus(x):
    """A head with a long memory has a very negative x. There 1 + e^x would round e^x away, so it takes a series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))
