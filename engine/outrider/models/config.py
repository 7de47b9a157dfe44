"""A checkpoint's architecture, reduced to what the decoder needs. What it cannot run is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from outrider.errors import StartupError
from outrider.model_files.generation_config import read_generation_config
from outrider.model_files.json_files import read_json
from outrider.model_files.layout import CONFIG, check_companions
from outrider.models.rope import compute_rope, count_positions
from outrider.models.support import check_support, unsupported

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
_MAX_SIZE = 1 << 31
_LIMITS = {"num_hidden_layers": 4096, "head_dim": 1 << 16, "num_labels": 1 << 20}  # transformers makes lists this long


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


def read_hub_config(folder: Path, content: Mapping[str, Any] | None = None) -> Any:
    """transformers' own reading, which fills in defaults and older spellings. `content` stands in for the file."""
    stated = read_json(folder / CONFIG) if content is None else content
    for name in (*_SIZES, "num_labels"):
        value, low, high = stated.get(name), int(name != "num_labels"), _LIMITS.get(name, _MAX_SIZE)
        if isinstance(value, int) and not low <= value <= high:
            raise StartupError(f"{folder / CONFIG}: {name} must be from {low} to {high}, not {value!r:.100}")
    try:
        if content is None:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return AutoConfig.for_model(**content)
    except Exception as error:  # its validators raise many kinds
        if content is None:
            check_companions(folder, thoroughly=True)
        raise StartupError(f"cannot read {folder / CONFIG}: {' '.join(str(error).split()):.500}") from error


def read_config(folder: Path, content: Mapping[str, Any] | None = None) -> ModelConfig:
    """`content` stands in for the folder's file."""
    stated = read_json(folder / CONFIG) if content is None else content
    check_support(folder, stated)
    hub = read_hub_config(folder, content)
    check_support(folder, hub.to_dict())  # transformers may have read another file, which configuration_files names
    head_dim = getattr(hub, "head_dim", None) or hub.hidden_size // hub.num_attention_heads
    windows = _read_windows(hub)
    numbers = [("head_dim", head_dim), *(("sliding_window", window) for window in windows if window is not None)]
    for name, value in numbers:
        if type(value) is not int or value < 1:
            raise StartupError(f"{folder / CONFIG}: {name} must be a positive integer, not {value!r:.100}")
    if not hub.rms_norm_eps >= 0:
        raise StartupError(f"{folder / CONFIG}: rms_norm_eps must not be negative or NaN")
    if head_dim % 2:
        raise unsupported(folder, "an odd head_dim")
    if hub.num_attention_heads % hub.num_key_value_heads:
        raise unsupported(folder, "a num_key_value_heads that does not divide num_attention_heads")
    frequencies, rope_scale = compute_rope(hub, head_dim, folder / CONFIG)
    attention_bias = hub.model_type in ("llama", "qwen3") and hub.attention_bias
    return ModelConfig(
        vocab_size=hub.vocab_size,
        hidden_size=hub.hidden_size,
        intermediate_size=hub.intermediate_size,
        num_heads=hub.num_attention_heads,
        num_kv_heads=hub.num_key_value_heads,
        head_dim=head_dim,
        max_positions=min(count_positions(hub), _MAX_SIZE),
        norm_epsilon=hub.rms_norm_eps,
        windows=tuple(window and min(window, _MAX_SIZE - 1) for window in windows),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        has_qkv_bias=attention_bias or hub.model_type == "qwen2",
        has_output_bias=attention_bias,
        has_mlp_bias=hub.model_type == "llama" and hub.mlp_bias,
        has_head_norm=hub.model_type == "qwen3",
        ties_embeddings=hub.tie_word_embeddings,
        end_tokens=_read_end_tokens(stated, folder),
    )


def _read_windows(hub: Any) -> tuple[int | None, ...]:
    if hub.model_type in ("qwen2", "qwen3", "ministral"):  # the last is how transformers reads a Mistral's layer_types
        return tuple(hub.sliding_window if kind == "sliding_attention" else None for kind in hub.layer_types)
    # transformers' Llama attends to every position, whatever sliding_window says.
    window: int | None = hub.sliding_window if hub.model_type == "mistral" else None
    return (window,) * int(hub.num_hidden_layers)


def _read_end_tokens(stated: Mapping[str, Any], folder: Path) -> frozenset[int]:
    """Only those that a file states: the family's default is an ordinary token in most vocabularies."""
    values = [content.get("eos_token_id") for content in (stated, read_generation_config(folder))]
    lists = [value if isinstance(value, list) else [value] for value in values]
    return frozenset(token for tokens in lists for token in tokens if isinstance(token, int))
