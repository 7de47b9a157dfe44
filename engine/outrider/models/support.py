"""Refuses a config.json that asks for something that the decoder does not do.

It imports neither torch nor transformers, so a model can be refused before its weights are downloaded.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.quantization import read_quantization
from outrider.models.families.base import find_family

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
# Fields that change the maths in some family, each with the values at which it changes nothing, beside null and false.
# A config may carry any other field: published ones have many that no forward pass reads.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping", "llama_4_scaling_beta"), (0,)),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), (0, 1)),
    **dict.fromkeys(("no_rope_layers", "no_rope_layer_interval", "num_kv_shared_layers"), (0, [])),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "attention_chunk_size", "clip_qkv"), ()),
    **dict.fromkeys(("rope_interleaved", "rope_interleave", "alibi", "use_qk_norm", "kv_lora_rank"), ()),
    **dict.fromkeys(("use_parallel_residual", "use_bidirectional_attention"), ()),
}


def check_support(folder: Path, config: Mapping[str, Any]) -> None:
    if feature := _find_unsupported(config):
        raise unsupported(folder, feature)
    read_quantization(folder, config)


def unsupported(folder: Path, feature: str) -> StartupError:
    return StartupError(f"{folder} uses {feature:.200}, which is not supported")


def _find_unsupported(config: Mapping[str, Any]) -> str | None:
    """A value of the wrong type is left for transformers to name."""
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
        config = {**rope, **config}
    family = find_family(config.get("model_type"))
    for name, neutral in _NEUTRAL_VALUES.items():
        value = config.get(name)
        if (
            value is not None
            and value is not False
            and value not in neutral
            and family
            and name not in family.config_fields
        ):
            return f"{name} in a {config['model_type']} model"
    return None


def _names(config: Mapping[str, Any], key: str) -> list[str]:
    return list(map(str, value)) if isinstance(value := config.get(key), list) else []
