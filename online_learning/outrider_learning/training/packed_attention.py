"""Attention for requests that lie end to end in one batch, as a function for transformers' models.

A batch runs in two passes. The first computes the prompts' keys and values without gradients, which takes a third of
the arithmetic and keeps no activations. The second trains on the replies, which attend to them.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from outrider.models.config import ModelConfig
from outrider.models.families.base import find_family

_Pieces = tuple[Tensor, ...]  # for each request, [1, heads, tokens, head_dim]


@dataclass
class Packing:
    """One pass of a batch. Its last request is padding."""

    lengths: list[int]
    earlier: "Packing | None" = None  # the pass that ran the same requests' earlier tokens
    keys_and_values: dict[int, tuple[_Pieces, _Pieces]] = field(default_factory=dict)  # by layer, without gradients


def can_pack(config: ModelConfig) -> bool:
    """Whether `attend_within_requests` does all that the model's layers do between tokens."""
    return find_family(config.model_type) is not None and not any(
        layer.delta_net or layer.has_sinks or layer.attention_cap or layer.kv_source is not None
        for layer in config.layers
    )


def attend_within_requests(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packing: Packing, **options: Any
) -> tuple[Tensor, None]:
    """A mask over all of the requests would cost the square of the whole batch."""
    # In bf16, a CPU compiles and keeps a kernel for every new length: 20 MB a step, and no faster.
    dtype = torch.float32 if query.is_cpu else value.dtype
    queries, keys, values = (torch.split(part.to(dtype), packing.lengths, dim=2) for part in (query, key, value))
    if packing.earlier:
        earlier_keys, earlier_values = packing.earlier.keys_and_values[module.layer_idx]
        keys, values = _join(earlier_keys, keys), _join(earlier_values, values)
    elif not torch.is_grad_enabled():
        packing.keys_and_values[module.layer_idx] = keys, values
    with torch.autocast(query.device.type, enabled=False):
        outputs = [
            _attend(*own, options.get("sliding_window"), options["scaling"])
            for own in zip(queries, keys, values, strict=True)
        ]
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def _join(earlier: _Pieces, later: _Pieces) -> _Pieces:
    return *(torch.cat(pair, dim=2) for pair in zip(earlier[:-1], later[:-1], strict=True)), later[-1]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float) -> Tensor:
    length, num_keys = queries.shape[2], keys.shape[2]
    if not length:
        return queries
    band, first = None, num_keys - length
    if first or (window and window < num_keys):
        band = torch.ones(length, num_keys, dtype=torch.bool, device=queries.device)
        band = band.tril(first).triu(first + 1 - (window or num_keys))
    return scaled_dot_product_attention(
        queries, keys, values, band, is_causal=band is None, scale=scale, enable_gqa=True
    )
