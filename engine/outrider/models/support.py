"""What a config may ask for. It imports neither torch nor transformers, so it can be checked before a download."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.errors import StartupError

# "ministral" is what transformers saves a Mistral as whose layers differ in their windows.
SUPPORTED_FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


def check_support(folder: Path, config: Mapping[str, Any]) -> None:
    if feature := _find_unsupported(config):
        raise unsupported(folder, feature)


def unsupported(folder: Path, feature: str) -> StartupError:
    return StartupError(f"{folder} uses {feature:.200}, which is not supported")


def _find_unsupported(config: Mapping[str, Any]) -> str | None:
    """A value of the wrong type is left for transformers to name."""
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        return f"{method or 'quantized'} weights (quantization_config)"
    if isinstance(quantization := config.get("quantization"), dict) and "bits" in quantization:
        return "MLX's quantized weights (quantization)"
    if config.get("is_causal") is False:
        return "attention to later tokens (is_causal)"
    if config.get("per_layer_config"):
        return "settings for each layer (per_layer_config)"
    # A class with another task's head is not a language model. A bare decoder with tied embeddings is one.
    if others := [name for name in _names(config, "architectures") if re.search(r"For(?!CausalLM)[A-Z]", name)]:
        return f"the architecture {others[0]}"
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        return f"the activation {activation}"
    if kinds := set(_names(config, "layer_types")) - {"full_attention", "sliding_attention"}:
        return f"layers of type {min(kinds)}"
    if isinstance(rope := config.get("rope_scaling") or config.get("rope_parameters"), dict):
        if any(isinstance(value, dict) for value in rope.values()):
            return "a RoPE variant for each layer"
        if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
            return f"the RoPE variant {rope_type}"
    return None


def _names(config: Mapping[str, Any], key: str) -> list[str]:
    return list(map(str, value)) if isinstance(value := config.get(key), list) else []
