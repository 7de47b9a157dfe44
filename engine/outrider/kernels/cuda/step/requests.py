"""Reads and extends a request's row on the device. constants.py has its layout."""

import triton
import triton.language as tl

from outrider.kernels.cuda.step.constants import COUNT_UNIT, LENGTH, MARKS, TILE
from outrider.kernels.cuda.step.jit import kernel


@triton.jit
def read_float(request, option):
    return tl.load(request + option).to(tl.float32, bitcast=True)


@triton.jit
def write_tokens(request, vocab_size, positions, tokens, is_token):
    tl.store(request + MARKS + vocab_size + positions, tokens, is_token)
    tl.atomic_add(request + MARKS + tokens, COUNT_UNIT, is_token & (tokens < vocab_size), sem="relaxed")


@kernel
def append_tokens(state, stride, vocab_size, news):
    """A program for each request. `news` has their rows, their counts, where their tokens start, and the tokens."""
    entry, num_requests = news + tl.program_id(0), tl.num_programs(0)
    request, count = state + tl.load(entry) * stride, tl.load(entry + num_requests)
    tokens, length = news + 3 * num_requests + tl.load(entry + 2 * num_requests), tl.load(request + LENGTH)
    for first in range(0, count, TILE):
        steps = first + tl.arange(0, TILE)
        write_tokens(request, vocab_size, length + steps, tl.load(tokens + steps, steps < count, 0), steps < count)
    tl.debug_barrier()
    tl.store(request + LENGTH, length + count)
