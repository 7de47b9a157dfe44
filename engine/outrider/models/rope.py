"""Rotary position embedding (RoPE): a config's frequencies, and the longest context in which they are constant."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider.errors import StartupError, first_line
from outrider.models.config import RopeSpec
from outrider.models.support import unsupported


def read_rope(hf_config: Any, head_dim: int, source: Path) -> RopeSpec:
    parameters, rope_type = hf_config.rope_parameters, hf_config.rope_parameters["rope_type"]
    for name in ("rope_theta", "factor", "original_max_position_embeddings"):
        value = parameters.get(name)
        if name != "rope_theta" and (value is None or rope_type == "default"):
            continue
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise StartupError(f"{source}: {name} must be a positive number, not {value!r:.100}")
    if rope_type == "default":  # for which these families ignore partial_rotary_factor
        frequencies = 1 / float(parameters["rope_theta"]) ** (torch.arange(0, head_dim, 2).float() / head_dim)
        return RopeSpec(tuple(frequencies.tolist()))
    if rope_type != "proportional" and parameters.get("partial_rotary_factor", 1) != 1:
        raise unsupported(source.parent, "RoPE on part of a head (partial_rotary_factor)")
    try:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](hf_config)
        if len(frequencies) != head_dim // 2 or not (frequencies.isfinite().all() and math.isfinite(scale)):
            raise ValueError("they give no finite frequency for each pair of dimensions")
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise StartupError(
            f"{source}: the {rope_type} RoPE parameters are invalid: {first_line(error):.200}"
        ) from error
    return RopeSpec(tuple(frequencies.tolist()), scale)


def rope_table(rope: RopeSpec, num_positions: int) -> torch.Tensor:
    """Returns [num_positions, head_dim]: each position's cosines, then its sines."""
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), torch.tensor(rope.frequencies))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale


def count_positions(hf_config: Any) -> int:
    """The longest context. As in vLLM, a factor stretches it even where max_position_embeddings was left as it was.

    Past their original context, "dynamic" and "longrope" change every position's frequencies with the length of the
    sequence, which a KV cache cannot follow. So they stop there.
    """
    parameters, stated = hf_config.rope_parameters, int(hf_config.max_position_embeddings)
    factor, original = parameters.get("factor") or 1, parameters.get("original_max_position_embeddings") or stated
    match parameters["rope_type"]:
        case "yarn":
            return max(stated, int(original * factor))
        case "linear":
            return max(stated, int(stated * factor))
        case "longrope":
            return min(stated, int(original))
    return stated
