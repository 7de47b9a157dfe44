"""Rotary position embedding (RoPE): a config's frequencies, and the longest context in which they are constant."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider.errors import StartupError, first_line
from outrider.models.config import QueryScaling, RopeSpec
from outrider.models.support import unsupported


def read_rope(hf_config: Any, layer_type: str | None, head_dim: int, source: Path, *, is_partial: bool) -> RopeSpec:
    """`layer_type` is for a family with a RoPE for each. Only one that `is_partial` can rotate a part of each head."""
    parameters = hf_config.rope_parameters.get(layer_type) if layer_type else hf_config.rope_parameters
    if not parameters:
        raise StartupError(f"{source}: rope_parameters has no entry for {layer_type}")
    rope_type, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
    for name in ("rope_theta", "factor", "original_max_position_embeddings"):
        value = parameters.get(name)
        if name != "rope_theta" and (value is None or rope_type == "default"):
            continue
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise StartupError(f"{source}: {name} must be a positive number, not {value!r:.100}")
    width = head_dim
    if is_partial and rope_type != "proportional":
        if (
            not isinstance(share, int | float)
            or not 0 < share <= 1
            or (width := int(head_dim * share)) % 2
            or not width
        ):
            raise StartupError(f"{source}: partial_rotary_factor must leave whole pairs of a head, not {share!r:.100}")
    elif rope_type not in ("default", "proportional") and share != 1:  # for the default, such families ignore it
        raise unsupported(source.parent, "RoPE on part of a head (partial_rotary_factor)")
    if rope_type == "default":
        frequencies = 1 / float(parameters["rope_theta"]) ** (torch.arange(0, width, 2).float() / width)
        return RopeSpec(tuple(frequencies.tolist()))
    try:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](hf_config, layer_type=layer_type)
        if len(frequencies) != width // 2 or not (frequencies.isfinite().all() and math.isfinite(scale)):
            raise ValueError("they give no finite frequency for each pair of dimensions")
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise StartupError(
            f"{source}: the {rope_type} RoPE parameters are invalid: {first_line(error):.200}"
        ) from error
    return RopeSpec(tuple(frequencies.tolist()), scale)


def rope_table(rope: RopeSpec, num_positions: int) -> torch.Tensor:
    """Returns [num_positions, rotated dimensions]: each position's cosines, then its sines."""
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), torch.tensor(rope.frequencies))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale


def query_factors(scaling: QueryScaling, num_positions: int) -> torch.Tensor:
    return 1 + scaling.beta * (torch.arange(num_positions) // scaling.period).log1p()


def count_positions(hf_config: Any) -> int:
    """The longest context. As in vLLM, a factor stretches it even where max_position_embeddings was left as it was.

    Past their original context, "dynamic" and "longrope" change every position's frequencies with the length of the
    sequence, which a KV cache cannot follow. So they stop there.
    """
    parameters, stated = hf_config.rope_parameters, int(hf_config.max_position_embeddings)
    factor, original = parameters.get("factor") or 1, parameters.get("original_max_position_embeddings") or stated
    match parameters.get("rope_type"):  # a model with a RoPE for each type of layer states its whole context
        case "yarn":
            return max(stated, int(original * factor))
        case "linear":
            return max(stated, int(stated * factor))
        case "longrope":
            return min(stated, int(original))
    return stated
