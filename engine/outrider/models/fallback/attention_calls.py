"""Describes a call of transformers' attention function as a LayerSpec, and computes it plainly from that."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from outrider.models.config import LayerSpec
from outrider.models.fallback.masks import read_window
from outrider.models.fallback.modules import UnsupportedFeatureError

SINKS = "s_aux"  # the argument that holds them
_HARMLESS_TENSORS = (SINKS, "position_ids", "cache_position")


def describe_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any], max_positions: int
) -> LayerSpec:
    """The spec has no RoPE and no norms, since the model has applied its own. The narrower heads will be padded."""
    if others := [name for name, each in options.items() if torch.is_tensor(each) and name not in _HARMLESS_TENSORS]:
        raise UnsupportedFeatureError(f"sparse or biased attention ({others[0]})")
    window, stated = read_window(mask, max_positions), options.get("sliding_window")
    if stated and 0 < stated < max_positions and stated != window:
        raise UnsupportedFeatureError("a sliding_window that its mask does not follow")
    batch_size, num_heads, num_tokens, width = query.shape
    if batch_size != 1 or key.shape[2] != num_tokens or key.shape[:3] != value.shape[:3] or num_heads % key.shape[1]:
        raise UnsupportedFeatureError("attention over other keys than each token's own")
    head_dim, scale = max(width, value.shape[3]), options.get("scaling")
    return LayerSpec(
        num_heads=num_heads,
        num_kv_heads=key.shape[1],
        head_dim=head_dim + head_dim % 2,
        intermediate_size=0,
        attention_scale=float(width**-0.5 if scale is None else scale),
        rope=None,
        sliding_window=window,
        attention_cap=float(cap) if (cap := options.get("softcap")) else None,
        has_sinks=options.get(SINKS) is not None,
    )


def attend_plainly(
    spec: LayerSpec, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, distances: Tensor
) -> Tensor:
    """`distances` is [queries, keys]: how far back each key lies. It is negative for one of another sequence."""
    key, value = (each.repeat_interleave(spec.num_heads // spec.num_kv_heads, 1) for each in (key, value))
    scores = query @ key.mT * spec.attention_scale
    if spec.attention_cap:
        scores = (scores / spec.attention_cap).tanh() * spec.attention_cap
    is_hidden = (distances < 0) | (distances >= (spec.sliding_window or torch.inf))
    scores = scores.masked_fill(is_hidden, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.view(-1, 1, 1))
    return ((scores - log_total).exp() @ value).transpose(1, 2).contiguous()
