"""Reads a layer's sliding window from its mask, which is the only place where some models express it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from outrider.models.fallback.modules import MASKED, UnsupportedFeatureError

_RULE = "outrider_rule"  # the attribute of a mask that says how it was made; a changed copy lacks it


def read_window(mask: Any, max_positions: int) -> int | None:
    """Checks the mask's rule far beyond the traced tokens, at the places where windows and chunks differ."""
    if mask is None:
        return None
    if not hasattr(mask, _RULE) or mask.any():
        raise UnsupportedFeatureError("a bias or a mask of its own in attention")
    is_visible, window = getattr(mask, _RULE)
    edges = torch.tensor([0, window or 0, 2 * (window or 0), max_positions // 2, max_positions - 1])
    positions = (edges[:, None] + torch.arange(-2, 3)).flatten().clamp(0, max_positions - 1)
    queries, keys, first = positions[:, None], positions[None], torch.tensor(0)
    try:
        visible = is_visible(first, first, queries, keys)
    except IndexError as error:  # the rule looks at the tokens themselves
        raise UnsupportedFeatureError("a mask that depends on the tokens") from error
    if (visible & (keys > queries)).any():
        raise UnsupportedFeatureError("attention to later tokens, as in an encoder")
    if (visible != (keys <= queries) & (keys > queries - (window or max_positions))).any():
        raise UnsupportedFeatureError("chunked attention, or another mask that is not a sliding window")
    return window if window and window < max_positions else None


def _describe_mask(
    q_length: int, kv_length: int, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Tensor:
    mask = torch.zeros(1, 1, q_length, kv_length)
    setattr(mask, _RULE, (mask_function, local_size))
    return mask


AttentionMaskInterface.register(MASKED, _describe_mask)
