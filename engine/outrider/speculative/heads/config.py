"""A head's architecture: read from either published layout, or chosen for a target. What it cannot run is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from outrider.errors import StartupError
from outrider.models.config import CacheSpec, LayerSpec, ModelConfig
from outrider.models.config_reader import read_config
from outrider.models.head_layout import (
    AUX_LAYERS_KEY,
    FORMAT_KEY,
    FORMAT_VERSION,
    as_layer_config,
    check_head_support,
    default_aux_layers,
    to_original_layout,
)
from outrider.trace import MAX_FEATURE_TOKENS

_MIN_VOCABULARY, _VOCABULARY_SHARE = 4096, 6


@dataclass(frozen=True)
class HeadConfig:
    shares_output_layer: ClassVar[bool] = False  # with the target

    model: ModelConfig  # the head as a model of one layer; for Medusa, only its widths count
    aux_layers: tuple[int, ...]  # the target's layers whose inputs it reads; num_layers stands for the final output
    target_width: int
    draft_vocab_size: int
    num_parallel: int  # Medusa's heads; 0 for EAGLE
    norm_before_residual: bool
    content: Mapping[str, Any] = field(compare=False)  # as config.json in the original layout

    @property
    def layer(self) -> LayerSpec:
        return self.model.layers[0]

    @property
    def kv_cache(self) -> list[CacheSpec]:
        """Medusa attends to nothing."""
        return [] if self.num_parallel else self.model.kv_cache

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of its weights, by name in the original layout."""
        config, width, inner = self.layer, self.model.hidden_size, self.layer.intermediate_size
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
            parts["fc"] = (width, len(self.aux_layers) * self.target_width)
            parts |= {
                f"midlayer.{name}": (width,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")
            }
            parts |= {f"midlayer.self_attn.{name}_proj": shape for name, shape in attention.items()}
            parts |= {f"midlayer.mlp.{name}": shape for name, shape in mlp.items()}
        return {f"{name}.weight": shape for name, shape in parts.items()}


def read_head_config(folder: Path, target: ModelConfig) -> HeadConfig:
    return _parse(folder, to_original_layout(folder), target)


def cut_vocab_size(vocab_size: int) -> int:
    return min(vocab_size, max(_MIN_VOCABULARY, vocab_size // _VOCABULARY_SHARE))


def design_head(drafter: str, target: ModelConfig, aux_layers: list[int], **overrides: Any) -> HeadConfig:
    """A new head. It is narrower than the target's layers, because it has only a server's own traffic to learn from."""
    # Of attention layers that differ, as Gemma 4's do, it follows the one with the narrowest heads.
    layer = min(target.layers, key=lambda layer: (bool(layer.delta_net), layer.head_dim))
    counts = range(2, max(2, layer.num_heads // 2) + 1, 2)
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
        "head_dim": layer.head_dim,
        "max_position_embeddings": MAX_FEATURE_TOKENS,
        "rms_norm_eps": target.norm_epsilon,
        "rope_theta": 10_000.0,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": cut_vocab_size(target.vocab_size),
        "tie_word_embeddings": False,
        AUX_LAYERS_KEY: aux_layers,
    }
    return _parse(Path(drafter), content | overrides, target)


def _parse(folder: Path, content: dict[str, Any], target: ModelConfig) -> HeadConfig:
    check_head_support(folder, content)
    model = read_config(folder, as_layer_config(content))
    if not _is_one_llama_layer(model):
        raise StartupError(f"{folder} is not one Llama layer, as an EAGLE-3 head is")

    def read_count(key: str, default: int) -> int:
        if type(value := content.get(key) or default) is not int or value < 0:
            raise StartupError(f"{folder / 'config.json'}: {key} must be a positive integer, not {value!r}")
        return value

    if not isinstance(norm_before_residual := content.get("norm_before_residual") or False, bool):
        raise StartupError(f"{folder / 'config.json'}: norm_before_residual must be true or false")
    config = HeadConfig(
        model,
        _read_aux_layers(folder, content, target),
        read_count("target_hidden_size", model.hidden_size),
        read_count("draft_vocab_size", model.vocab_size),
        read_count("medusa_num_heads", 0),
        norm_before_residual,
        content,
    )
    if config.num_parallel and (len(config.aux_layers), model.hidden_size) != (1, config.target_width):
        raise StartupError(f"{folder}: Medusa heads read one layer, and are as wide as the target")
    for name, own, wanted in (
        ("hidden_size", config.target_width, target.hidden_size),
        ("vocab_size", model.vocab_size, target.vocab_size),
    ):
        if own != wanted:
            raise StartupError(f"{folder} was made for a target whose {name} is {own}, and this one's is {wanted}")
    return config


def _read_aux_layers(folder: Path, content: dict[str, Any], target: ModelConfig) -> tuple[int, ...]:
    nested = (content.get("eagle_config") or {}).get(AUX_LAYERS_KEY)
    listed = content.get(AUX_LAYERS_KEY) or nested or default_aux_layers(target.num_layers)
    shift = int(listed is nested)  # there, a layer's number stands for its output
    if not isinstance(listed, list) or not all(
        type(index) is int and 0 <= index + shift <= target.num_layers for index in listed
    ):
        raise StartupError(f"{folder}: {AUX_LAYERS_KEY} is {listed!r}, but the target has {target.num_layers} layers")
    return tuple(index + shift for index in listed)


def _is_one_llama_layer(model: ModelConfig) -> bool:
    """A sliding window may be added to it. The trainer's network has nothing else."""
    layer = model.layers[0]
    sizes = {name: getattr(layer, name) for name in ("num_heads", "num_kv_heads", "head_dim", "intermediate_size")}
    scale = 1 / math.sqrt(layer.head_dim)
    plain = LayerSpec(**sizes, attention_scale=scale, rope=layer.rope, sliding_window=layer.sliding_window)
    return model.layers == (plain,) and bool(layer.rope) and model.embedding_multiplier == model.logits_multiplier == 1
