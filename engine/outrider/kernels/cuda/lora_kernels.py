"""The Triton kernels of `Kernels.add_lora`, on a LoraStack.

A program takes ROWS adjacent tokens, one of the adapters among them, and one of that adapter's updates. It masks the
other tokens, so a token's sums run in the same order in any batch. A tile of the base model's tokens returns at once.
"""

import triton
import triton.language as tl

from outrider.kernels.cuda.planning import FIRST_TOKEN, NUM_TOKENS, SEQUENCE_FIELDS
from outrider.models.lora_stack import UpdateField

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)
COLUMNS = tl.constexpr(256)
SPLIT_TERMS = tl.constexpr(1024)  # of A's product, so that a few tokens still occupy many processors
_TERMS = tl.constexpr(128)
_CHUNK = tl.constexpr(256)
_NO_ADAPTER = tl.constexpr(1 << 30)
_UPDATE_FIELDS = tl.constexpr(len(UpdateField))
_RANK = tl.constexpr(UpdateField.RANK.value)
_A_START = tl.constexpr(UpdateField.A_START.value)
_B_START = tl.constexpr(UpdateField.B_START.value)
_FIRST_COLUMN = tl.constexpr(UpdateField.FIRST_COLUMN.value)
_WIDTH = tl.constexpr(UpdateField.WIDTH.value)


@triton.jit(do_not_specialize=["sequences", "by_sequence"])
def spread_adapters(sequences, by_sequence, by_token):
    """A program takes one sequence."""
    sequence, adapter = sequences + tl.program_id(0) * SEQUENCE_FIELDS, tl.load(by_sequence + tl.program_id(0))
    first_token, count = tl.load(sequence + FIRST_TOKEN), tl.load(sequence + NUM_TOKENS).to(tl.int32)
    for first in range(0, count, _CHUNK):
        steps = first + tl.arange(0, _CHUNK)
        tl.store(by_token + first_token + steps, adapter.to(tl.int32), steps < count)


@triton.jit(do_not_specialize=["logit_rows", "num_rows"])
def shrink_lora(
    x,
    shrunk,
    weights,
    updates,
    adapters,
    logit_rows,
    num_rows,
    IN_FEATURES: tl.constexpr,
    UPDATES: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
):
    """Writes x A^T as [rows, UPDATES, SPLITS, MAX_RANK], in float32. MAX_RANK is a multiple of RANKS."""
    rows, is_own, update = _find_work(updates, adapters, logit_rows, num_rows, UPDATES)
    split, first_rank = tl.program_id(1) % SPLITS, tl.program_id(1) // SPLITS * RANKS
    rank = tl.load(update + _RANK)
    if first_rank < rank:
        ranks = first_rank + tl.arange(0, RANKS)[None, :]
        a = weights + tl.load(update + _A_START) + ranks * IN_FEATURES
        sums = tl.full([ROWS, RANKS], 0, tl.float32)
        for first in range(split * SPLIT_TERMS, tl.minimum(split * SPLIT_TERMS + SPLIT_TERMS, IN_FEATURES), _TERMS):
            terms = first + tl.arange(0, _TERMS)
            left = tl.load(x + rows * IN_FEATURES + terms[None, :], is_own & (terms < IN_FEATURES)[None, :], 0.0)
            right = tl.load(a + terms[:, None], (ranks < rank) & (terms < IN_FEATURES)[:, None], 0.0)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
        places = (rows * UPDATES + tl.program_id(2) % UPDATES) * SPLITS + split
        tl.store(shrunk + places * MAX_RANK + ranks, sums, is_own)


@triton.jit(do_not_specialize=["logit_rows", "num_rows"])
def expand_lora(
    output,
    shrunk,
    weights,
    updates,
    adapters,
    logit_rows,
    num_rows,
    OUT_FEATURES: tl.constexpr,
    UPDATES: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
):
    """Adds the product with B^T to [rows, OUT_FEATURES]."""
    rows, is_own, update = _find_work(updates, adapters, logit_rows, num_rows, UPDATES)
    rank, width = tl.load(update + _RANK).to(tl.int32), tl.load(update + _WIDTH)
    if tl.program_id(1) * COLUMNS < width:
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        b = weights + tl.load(update + _B_START) + columns
        own = shrunk + (rows * UPDATES + tl.program_id(2) % UPDATES) * SPLITS * MAX_RANK
        sums = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for first in range(0, rank, RANKS):
            ranks = first + tl.arange(0, RANKS)
            left = tl.full([ROWS, RANKS], 0, tl.float32)
            for split in range(SPLITS):
                left += tl.load(own + split * MAX_RANK + ranks[None, :], is_own, 0.0)
            right = tl.load(b + ranks[:, None] * width, (ranks < rank)[:, None] & (columns < width), 0.0)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
        places, inside = output + rows * OUT_FEATURES + tl.load(update + _FIRST_COLUMN) + columns, columns < width
        tl.store(places, tl.load(places, is_own & inside, 0.0).to(tl.float32) + sums, is_own & inside)


@triton.jit
def _find_work(updates, adapters, logit_rows, num_rows, UPDATES: tl.constexpr):
    """Returns the rows as a column, which of them have the program's adapter, and its update.

    The nth program of a tile takes the nth smallest adapter there. If there is none, it gets an update of rank 0.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    tokens = rows
    if logit_rows is not None:
        tokens = tl.load(logit_rows + rows, rows < num_rows, 0)
    numbers = tl.load(adapters + tokens, rows < num_rows, 0)
    adapter = tl.min(tl.where(numbers > 0, numbers, _NO_ADAPTER))
    for _ in range(tl.program_id(2) // UPDATES):
        adapter = tl.min(tl.where(numbers > adapter, numbers, _NO_ADAPTER))
    entry = tl.where(adapter == _NO_ADAPTER, 0, adapter) * UPDATES + tl.program_id(2) % UPDATES
    return rows[:, None], (numbers == adapter)[:, None], updates + entry * _UPDATE_FIELDS
