"""A running request's row on the device: its options, what its penalties count, and its tokens."""

import math
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from outrider.kernels.cuda.step.constants import (
    ADJUSTS,
    BIAS_SHIFT,
    BIASES,
    COUNT_UNIT,
    ENDS_REPLY,
    FLAGS,
    IN_PROMPT,
    LENGTH,
    MARKS,
    NEEDS_HOST,
    REPETITION,
    SAMPLES,
    TEMPERATURE,
    TILE,
    TRUNCATES,
)
from outrider.kernels.cuda.step.jit import kernel
from outrider.step.records import SamplingOptions


def describe_request(row: NDArray[np.int32], tokens: Sequence[int], options: SamplingOptions, vocab_size: int) -> int:
    """Fills the row up to its last token, and returns its flags."""
    sampler, params = options.sampler, options.sampler.params
    first_token = MARKS.value + vocab_size
    row[:first_token], row[first_token:] = 0, tokens
    marks = row[MARKS.value : first_token]
    marks[[token for token in sampler.end_tokens if token < vocab_size]] = ENDS_REPLY.value

    biased = [token for token in params.logit_bias if token < vocab_size]
    if biased:
        marks[biased] += np.arange(1, len(biased) + 1, dtype=np.int32) << BIAS_SHIFT.value
        row.view(np.float32)[BIASES.value :][: len(biased)] = [params.logit_bias[token] for token in biased]
    is_penalised = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    if is_penalised:
        prompt, reply = np.split(row[first_token:], [sampler.num_prompt_tokens])
        marks[prompt[prompt < vocab_size]] |= IN_PROMPT.value
        np.add.at(marks, reply[reply < vocab_size], COUNT_UNIT.value)

    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    flags: int = ADJUSTS.value * bool(biased or is_penalised or params.min_tokens)
    flags += NEEDS_HOST.value * options.needs_host
    if not params.is_greedy:
        flags += SAMPLES.value + TRUNCATES.value * bool(top_k or params.top_p < 1 or params.min_p)
    min_length = min(sampler.num_prompt_tokens + params.min_tokens, 2**31 - 1)
    seed = sampler.seed & 0xFFFFFFFF, sampler.seed >> 32
    row.view(np.uint32)[: FLAGS.value + 1] = *seed, len(tokens), options.max_length, min_length, top_k, flags
    row.view(np.float32)[TEMPERATURE.value : REPETITION.value + 1] = (
        params.temperature,
        params.top_p,
        math.log(params.min_p) if params.min_p else -math.inf,
        params.presence_penalty,
        params.frequency_penalty,
        params.repetition_penalty,
    )
    return flags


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


@kernel
def scatter(table, news, count, SIZE: tl.constexpr):
    """`news` has `count` offsets into the table, and then their values."""
    entries = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    inside = entries < count
    tl.store(table + tl.load(news + entries, inside, 0), tl.load(news + count + entries, inside, 0), inside)
