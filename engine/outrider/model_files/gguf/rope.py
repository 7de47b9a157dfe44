"""A GGUF file's RoPE settings as transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

from outrider.model_files.gguf.keys import Keys

_FACTORS = "rope_freqs.weight"
_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = _FACTORS, _SHORT_FACTORS, _LONG_FACTORS  # each holds a divisor for every frequency
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_UNROTATED = 1e29  # a greater divisor stands for a frequency of 0
# yarn_attn_factor is left out, as in llama.cpp. It may hold a config's attn_factor, which transformers ignores too.
_YARN_OPTIONS: dict[str, tuple[str, Any]] = {
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
    "truncate": ("yarn_truncate", bool),
}


def read_base(keys: Keys, key: str = "rope.freq_base") -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": keys.positive(key, float, 10000.0, limit=1e29)}


def read_rope(keys: Keys, config: Mapping[str, Any]) -> dict[str, Any]:
    rope, context, has_factors = read_base(keys), config["max_position_embeddings"], _FACTORS in keys.tensors
    kind = keys.metadata.get(keys.name("rope.scaling.type"), str, "linear")
    has_new_key = keys.find("rope.scaling.factor", float) is not None
    factor = keys.optional("rope.scaling.factor" if has_new_key else "rope.scale_linear", float) or 1.0
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    if kind not in ("none", "linear", "yarn") or (has_factors and is_scaled):
        raise keys.metadata.unsupported(f"the RoPE scaling {kind!r}" + f" together with {_FACTORS}" * has_factors)
    if has_factors:  # Llama 3's scaling. LongRoPE is transformers' form for such a list.
        divisors = keys.floats(_FACTORS, config["head_dim"] // 2)
        return rope | _describe_longrope(divisors, divisors, context) | {"factor": 1.0, "attention_factor": 1.0}
    if kind == "yarn":
        options = {field: keys.find(f"rope.scaling.{key}", kind) for field, (key, kind) in _YARN_OPTIONS.items()}
        rope |= {field: value for field, value in options.items() if value is not None}
        rope["original_max_position_embeddings"] = keys.positive(ORIGINAL_CONTEXT, int, context)
    return rope | ({"rope_type": kind, "factor": factor} if is_scaled else {})


def read_partial_rope(keys: Keys, config: Mapping[str, Any]) -> dict[str, Any]:
    """For a family that may rotate only the start of each head, and may have Phi's LongRoPE."""
    head_dim, context = config["head_dim"], config["max_position_embeddings"]
    width = keys.positive("rope.dimension_count", int, head_dim, limit=head_dim)
    rope = config["rope_parameters"] | {"partial_rotary_factor": _share(width, head_dim)}
    if rope["rope_type"] == "default" and keys.tensors.keys() & {_SHORT_FACTORS, _LONG_FACTORS}:
        short, long = (keys.floats(name, width // 2) for name in (_SHORT_FACTORS, _LONG_FACTORS))
        rope |= _describe_longrope(short, long, original := keys.positive(ORIGINAL_CONTEXT, int, context))
        rope |= {
            "factor": context / original,
            "attention_factor": keys.positive("rope.scaling.attn_factor", float, 1.0),
        }
    return dict(rope)


def read_proportional_rope(keys: Keys, head_dim: int) -> dict[str, Any]:
    """Gemma 4's: the first frequencies are the ordinary ones, and the rest are 0."""
    divisors = keys.floats(_FACTORS, head_dim // 2)
    count = divisors.count(1.0)
    if not count or any(divisor < _UNROTATED for divisor in divisors[count:]):
        raise keys.metadata.unsupported(f"a {_FACTORS} other than that of proportional RoPE")
    return read_base(keys) | {"rope_type": "proportional", "partial_rotary_factor": _share(2 * count, head_dim)}


def _describe_longrope(short: list[float], long: list[float], context: int) -> dict[str, Any]:
    factors = {"short_factor": short, "long_factor": long}
    return {"rope_type": "longrope", "original_max_position_embeddings": context, **factors}


def _share(width: int, head_dim: int) -> float:
    """transformers multiplies it by `head_dim` and rounds down, which must give `width` again."""
    share = width / head_dim
    return share if int(share * head_dim) == width else math.nextafter(share, 1)
