"""A checkpoint's architecture, reduced to what the decoder needs. What it cannot run is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider.errors import StartupError, first_line
from outrider.hub import read_json

# "dynamic" departs from the default only past max_position_embeddings, which no request reaches.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "max_position_embeddings")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    windows: tuple[int | None, ...]  # each layer's sliding window
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    has_qkv_bias: bool
    has_output_bias: bool
    has_mlp_bias: bool
    has_head_norm: bool
    ties_embeddings: bool
    end_tokens: frozenset[int] = field(compare=False)  # no part of the architecture

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def rotary_table(self, num_positions: int) -> torch.Tensor:
        """Each position's cosines, then its sines."""
        angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), torch.tensor(self.rope_frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_config(folder: Path, content: Mapping[str, Any] | None = None) -> ModelConfig:
    """`content` stands in for the folder's file."""
    try:
        if content is None:
            hub = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            hub = AutoConfig.for_model(**content)
    except Exception as error:  # its validators raise many kinds
        raise StartupError(f"cannot read {folder / 'config.json'}: {' '.join(str(error).split())}") from error
    sizes = {name: getattr(hub, name) for name in _SIZES} | {"rope_theta": hub.rope_parameters.get("rope_theta", 1)}
    sizes["head_dim"] = getattr(hub, "head_dim", None) or 1
    for name, value in sizes.items():
        if not isinstance(value, int | float) or not value > 0:
            raise StartupError(f"{folder / 'config.json'}: {name} must be a positive number, not {value!r}")
    head_dim = getattr(hub, "head_dim", None) or hub.hidden_size // hub.num_attention_heads
    if feature := _find_unsupported(hub, head_dim):
        raise StartupError(f"{folder} uses {feature}, which is not supported")
    frequencies, rope_scale = _compute_rope(hub, head_dim)
    attention_bias = hub.model_type in ("llama", "qwen3") and hub.attention_bias
    return ModelConfig(
        vocab_size=hub.vocab_size,
        hidden_size=hub.hidden_size,
        intermediate_size=hub.intermediate_size,
        num_heads=hub.num_attention_heads,
        num_kv_heads=hub.num_key_value_heads,
        head_dim=head_dim,
        max_positions=hub.max_position_embeddings,
        norm_epsilon=hub.rms_norm_eps,
        windows=_read_windows(hub),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        has_qkv_bias=attention_bias or hub.model_type == "qwen2",
        has_output_bias=attention_bias,
        has_mlp_bias=hub.model_type == "llama" and hub.mlp_bias,
        has_head_norm=hub.model_type == "qwen3",
        ties_embeddings=hub.tie_word_embeddings,
        end_tokens=_read_end_tokens(hub, folder),
    )


def _find_unsupported(hub: Any, head_dim: int) -> str | None:
    if quantization := getattr(hub, "quantization_config", None):
        return f"{dict(quantization).get('quant_method', 'quantized')} weights (quantization_config)"
    if others := [name for name in hub.architectures or [] if not name.endswith("ForCausalLM")]:
        return f"the architecture {others[0]}"
    if hub.hidden_act not in ("silu", "swish"):
        return f"the activation {hub.hidden_act}"
    if (rope_type := hub.rope_parameters.get("rope_type", "a type for each layer")) not in _ROPE_TYPES:
        return f"the RoPE variant {rope_type}"
    if hub.rope_parameters.get("partial_rotary_factor", 1) != 1 or head_dim % 2:
        return "RoPE on part of a head (partial_rotary_factor, or an odd head_dim)"
    if kinds := set(getattr(hub, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"layers of type {min(kinds)}"
    if hub.num_attention_heads % hub.num_key_value_heads:
        return "a num_key_value_heads that does not divide num_attention_heads"
    return None


def _compute_rope(hub: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope_type = hub.rope_parameters["rope_type"]
    if rope_type == "default":
        return 1 / hub.rope_parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    try:
        return ROPE_INIT_FUNCTIONS[rope_type](hub)
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"the {rope_type} RoPE parameters are incomplete: {first_line(error)}") from error


def _read_windows(hub: Any) -> tuple[int | None, ...]:
    if hub.model_type in ("qwen2", "qwen3", "ministral"):  # the last is how transformers reads a Mistral's layer_types
        return tuple(hub.sliding_window if kind == "sliding_attention" else None for kind in hub.layer_types)
    window: int | None = hub.sliding_window if hub.model_type == "mistral" else None
    return (window,) * int(hub.num_hidden_layers)


def _read_end_tokens(hub: Any, folder: Path) -> frozenset[int]:
    generation = folder / "generation_config.json"
    values = [hub.eos_token_id, read_json(generation).get("eos_token_id") if generation.is_file() else None]
    lists = [value if isinstance(value, list) else [value] for value in values]
    return frozenset(token for tokens in lists for token in tokens if isinstance(token, int))
