"""Launches the kernels of a mixture of experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from outrider.kernels.cuda.moe import kernels
from outrider.kernels.cuda.moe.stacks import ExpertStack, StackedExperts
from outrider.kernels.cuda.quantized.layout import TILE
from outrider.models.ops import Kernels, MoeLayer

_FEATURES, _DENSE_TERMS, _PIECE = 64, 64, 1024
_FEW_ROWS, _INVARIANT_ROWS, _MANY_ROWS = 16, 32, 64  # of a block
_MAX_FEW_TOKENS = 512  # below the largest CUDA graph, so capturing the graphs compiles both blocks
_NOT_QUANTIZED = dict.fromkeys(("BITS", "EXPONENT_BITS", "ZERO", "GROUP_SIZE", "SCALE_TYPE", "HAS_OFFSETS"), 0)


class Groups(NamedTuple):
    """The (token, expert) pairs, by expert."""

    pairs: Tensor  # [experts, tokens]; a row has `counts` of them
    counts: Tensor  # [experts]
    num_pairs: int
    block_rows: int  # the pairs that a program takes


def mix_experts(ops: Kernels, x: Tensor, router_logits: Tensor, layer: MoeLayer, *, one_block: bool = False) -> Tensor:
    """With `one_block`, equal bits do not even rest on the tensor cores rounding alike in blocks of any size."""
    experts: StackedExperts = layer.experts
    (num_tokens, width), num_experts, top_k = x.shape, layer.spec.num_experts, layer.spec.top_k
    chosen, weights = (x.new_empty(num_tokens * top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    kernels.choose_experts[num_tokens,](
        router_logits.contiguous(),
        layer.scales,
        chosen,
        weights,
        EXPERTS=num_experts,
        PADDED_EXPERTS=next_power_of_2(num_experts),
        TOP_K=top_k,
        PADDED_TOP_K=next_power_of_2(top_k),
        RENORMALIZES=layer.spec.renormalizes,
        num_warps=1,
    )
    groups = group_by_expert(chosen, num_tokens, num_experts, x.dtype, one_block=one_block)
    gate_and_up = multiply_stacks(x, experts.gate_up, groups, 2 * experts.intermediate_size)
    terms = multiply_stacks(ops.gated(gate_and_up, layer.activation), experts.down, groups, width)
    output = x.new_empty(num_tokens, width)
    kernels.add_experts[num_tokens, cdiv(width, _PIECE)](terms, weights, output, width, top_k, _PIECE)
    return output


def group_by_expert(
    chosen: Tensor, num_tokens: int, num_experts: int, dtype: torch.dtype, *, one_block: bool = False
) -> Groups:
    """`chosen` has each pair's expert, and `dtype` is that of the products."""
    pairs, counts = chosen.new_empty(num_experts, num_tokens), chosen.new_empty(num_experts)
    kernels.group_pairs[num_experts,](chosen, pairs, counts, len(chosen), num_tokens, _PIECE)
    if dtype == torch.float32:  # which has no tensor cores, and twice the bytes
        rows = _FEW_ROWS
    elif one_block:
        rows = _INVARIANT_ROWS
    else:
        rows = _FEW_ROWS if len(chosen) <= _FEW_ROWS * num_experts and num_tokens <= _MAX_FEW_TOKENS else _MANY_ROWS
    return Groups(pairs, counts, len(chosen), rows)


def multiply_stacks(x: Tensor, stacks: Sequence[ExpertStack], groups: Groups, width: int) -> Tensor:
    """Returns [pairs, width]. `x` has a row for each token, or one for each pair."""
    num_pairs, num_tokens, rows = groups.num_pairs, groups.pairs.shape[1], groups.block_rows
    output = x.new_empty(num_pairs, width)
    for kind, members, *weights in stacks:
        # However the pairs fall, an expert has at most one block that is not full.
        max_blocks = min(num_pairs, num_pairs // rows + len(members), len(members) * cdiv(num_tokens, rows))
        kernels.multiply_experts[cdiv(kind.out_features, _FEATURES), max_blocks](
            x.contiguous(),
            *weights,
            members,
            groups.pairs,
            groups.counts,
            output,
            num_tokens,
            len(members),
            kind.in_features,
            kind.out_features,
            kind.num_tiles or cdiv(kind.in_features, _DENSE_TERMS),
            kind.first_column,
            width,
            PAIRS_PER_INPUT=num_pairs // len(x),
            PADDED_MEMBERS=next_power_of_2(len(groups.counts)),
            ROWS=rows,
            FEATURES=_FEATURES,
            TERMS=TILE if kind.layout else _DENSE_TERMS,
            **(kind.layout.constants if kind.layout else _NOT_QUANTIZED),
            num_warps=4,
            num_stages=3 if rows == _MANY_ROWS else 4,
        )
    return output
