"""A head's architecture: read from either published layout, or chosen for a target. What it cannot run is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.core.tracer import MAX_FEATURE_TOKENS
from outrider.errors import StartupError
from outrider.model_files.head_layout import (
    FORMAT_KEY,
    FORMAT_VERSION,
    TAPS_KEY,
    as_layer_config,
    check_head_support,
    to_original_layout,
)
from outrider.models.config import ModelConfig, read_config
from outrider.names import EAGLE, MEDUSA

_MEDUSA_HEADS = 4
_MIN_VOCABULARY, _VOCABULARY_SHARE = 4096, 6


@dataclass(frozen=True)
class HeadConfig:
    layer: ModelConfig  # for Medusa, only its widths count
    taps: tuple[int, ...]  # the target's layers whose input it reads; the number of layers stands for their output
    target_width: int
    draft_vocab_size: int
    num_parallel: int  # Medusa's heads; 0 for EAGLE
    norm_before_residual: bool
    content: Mapping[str, Any] = field(compare=False)  # as config.json in the original layout

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its weights, by their names in the original layout."""
        config, width, inner = self.layer, self.layer.hidden_size, self.layer.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        mlp = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
        parts: dict[str, tuple[int, ...]] = {"norm": (width,), "lm_head": (self.draft_vocab_size, width)}
        if self.num_parallel:
            parts |= {
                f"heads.{index}.{name}": shape for index in range(self.num_parallel) for name, shape in mlp.items()
            }
        else:
            attention = {
                "q": (queries, 2 * width),
                "k": (keys, 2 * width),
                "v": (keys, 2 * width),
                "o": (width, queries),
            }
            parts["fc"] = (width, len(self.taps) * self.target_width)
            parts |= {
                f"midlayer.{name}": (width,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")
            }
            parts |= {f"midlayer.self_attn.{name}_proj": shape for name, shape in attention.items()}
            parts |= {f"midlayer.mlp.{name}": shape for name, shape in mlp.items()}
        return {f"{name}.weight": shape for name, shape in parts.items()}


def read_head_config(folder: Path, target: ModelConfig) -> HeadConfig:
    return _parse(folder, to_original_layout(folder), target)


def design_head(drafter: str, target: ModelConfig) -> HeadConfig:
    """Narrower than one of the target's layers, because it has only a server's own traffic to learn from."""
    counts = range(2, max(2, target.num_heads // 2) + 1, 2)
    num_heads = max(count for count in counts if target.hidden_size % count == 0)  # as Llama's config demands
    content: dict[str, Any] = {
        FORMAT_KEY: FORMAT_VERSION,
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": target.hidden_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_heads // 2,
        "head_dim": target.head_dim,
        "max_position_embeddings": MAX_FEATURE_TOKENS,
        "rms_norm_eps": target.norm_epsilon,
        "rope_theta": 10_000.0,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": min(target.vocab_size, max(_MIN_VOCABULARY, target.vocab_size // _VOCABULARY_SHARE)),
        "tie_word_embeddings": False,
        TAPS_KEY: _usual_taps(target) if drafter == EAGLE else [target.num_layers],
    }
    if drafter == MEDUSA:
        own = {"medusa_num_heads": _MEDUSA_HEADS, "intermediate_size": target.hidden_size // 4}
        content |= own | {"architectures": ["OutriderMedusa"]}
    return _parse(Path(drafter), content, target)


def _parse(folder: Path, content: dict[str, Any], target: ModelConfig) -> HeadConfig:
    check_head_support(folder, content)
    layer = read_config(folder, as_layer_config(content))
    if layer.num_layers != 1 or layer.has_head_norm or layer.has_qkv_bias:
        raise StartupError(f"{folder} is not one Llama layer, as an EAGLE-3 head is")

    def read_count(key: str, default: int) -> int:
        if type(value := content.get(key) or default) is not int or value < 0:
            raise StartupError(f"{folder / 'config.json'}: {key} must be a positive integer, not {value!r}")
        return value

    if not isinstance(norm_before_residual := content.get("norm_before_residual") or False, bool):
        raise StartupError(f"{folder / 'config.json'}: norm_before_residual must be true or false")
    config = HeadConfig(
        layer,
        _read_taps(folder, content, target),
        read_count("target_hidden_size", layer.hidden_size),
        read_count("draft_vocab_size", layer.vocab_size),
        read_count("medusa_num_heads", 0),
        norm_before_residual,
        content,
    )
    if config.num_parallel and (len(config.taps), layer.hidden_size) != (1, config.target_width):
        raise StartupError(f"{folder}: Medusa heads read one layer, and are as wide as the target")
    for name, own, wanted in (
        ("hidden_size", config.target_width, target.hidden_size),
        ("vocab_size", layer.vocab_size, target.vocab_size),
    ):
        if own != wanted:
            raise StartupError(f"{folder} was made for a target whose {name} is {own}, and this one's is {wanted}")
    return config


def _read_taps(folder: Path, content: dict[str, Any], target: ModelConfig) -> tuple[int, ...]:
    nested = (content.get("eagle_config") or {}).get(TAPS_KEY)
    listed = content.get(TAPS_KEY) or nested or _usual_taps(target)
    shift = int(listed is nested)  # there, a layer's number stands for its output
    if not isinstance(listed, list) or not all(
        type(tap) is int and 0 <= tap + shift <= target.num_layers for tap in listed
    ):
        raise StartupError(f"{folder}: {TAPS_KEY} is {listed!r}, but the target has {target.num_layers} layers")
    return tuple(tap + shift for tap in listed)


def _usual_taps(target: ModelConfig) -> list[int]:
    return [min(2, target.num_layers), target.num_layers // 2, max(0, target.num_layers - 3)]
