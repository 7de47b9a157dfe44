"""Refuses a config.json that asks for something that the decoder does not do.

It imports neither torch nor transformers, so a model can be refused before its weights are downloaded.
"""

import importlib.util
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.layout import CONFIG
from outrider.model_files.quantization import read_quantization
from outrider.models.families.base import Family, find_family, has_family, is_multimodal, text_settings

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_GELU = "gelu_pytorch_tanh"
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
    "output_gate_type": ("silu", "swish"),
}
# Tracing a few tokens would not show the first three.
_BEYOND_ATTENTION = {
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "queries that are scaled by their place in the batch",
    "use_bidirectional_attention": "attention to later tokens",
    "alibi": "ALiBi",
}
# They state no layer types, and are not traced: building an RWKV layer may fetch a kernel from the hub.
_RECURRENT = ("rwkv", "xlstm", "recurrent_gemma", "mamba", "mamba2", "falcon_mamba")
_MODULE_COUNTS, _MAX_MODULES = re.compile(r"(\w+_)?(layers?|experts)"), 4096  # each takes time to build


def check_support(folder: Path, config: Mapping[str, Any]) -> None:
    if not has_family(config):
        check_plain_attention(folder, config)
    elif feature := _find_unsupported(config):
        raise unsupported(folder, feature)
    read_quantization(folder, config)


def check_plain_attention(folder: Path, config: Mapping[str, Any], name: str | None = None) -> None:
    """Refuses what a config alone rules out for a model that has no family. Tracing the model finds the rest."""
    name = name or str(folder)
    if not isinstance(model_type := config.get("model_type"), str) or not model_type:
        raise StartupError(f"{name} has no model_type in its {CONFIG}")
    if not _may_be_known(model_type):
        reason = "needs its own code, which is never run" if config.get("auto_map") else "transformers does not know"
        raise StartupError(f"{name} is a {' '.join(model_type.split()):.100} model, which {reason}")
    for settings in (config, config.get("text_config")):
        if isinstance(settings, Mapping) and (feature := _find_beyond_attention(folder, settings)):
            raise refuse_without_family(name, model_type, feature)


def overflows_float16(model_type: str) -> bool:
    """Whether published models of this type have activations beyond float16's range."""
    return model_type.startswith(("gemma2", "gemma3", "gemma4")) or model_type == "glm4"


def refuse_without_family(name: str | Path, model_type: str, feature: str) -> StartupError:
    return StartupError(f"{name} is a {model_type:.100} model with {feature:.200}, which is not supported")


def unsupported(folder: Path, feature: str) -> StartupError:
    return StartupError(f"{folder} uses {feature:.200}, which is not supported")


def _find_unsupported(config: Mapping[str, Any]) -> str | None:
    """A value of the wrong type is left for transformers to name."""
    if isinstance(quantization := config.get("quantization"), dict) and "bits" in quantization:
        return "MLX's quantized weights (quantization)"
    # A class with another task's head is not a language model. A bare decoder with tied embeddings is one.
    # A text decoder that was saved alone may keep the name of the multimodal class.
    was_wrapped = is_multimodal(config) or str(config.get("model_type")).endswith("_text")
    tasks = "CausalLM|ConditionalGeneration" if was_wrapped else "CausalLM"
    if others := [name for name in _names(config, "architectures") if re.search(rf"For(?!{tasks})[A-Z]", name)]:
        return f"the architecture {others[0]}"
    if is_multimodal(config) and "num_hidden_layers" in config and not config.get("text_config"):
        # transformers would leave these sizes unread, and take its defaults.
        return f"the model_type {config['model_type']} in place of {text_settings(config)['model_type']}"
    config = text_settings(config)
    family = find_family(config.get("model_type"))
    traits = family or Family
    if config.get("is_causal") is False:
        return "attention to later tokens (is_causal)"
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        return "attention to later tokens (use_bidirectional_attention)"
    if (layers := config.get("per_layer_config")) and not (
        "per_layer_config" in traits.config_fields and _sets_only_head_sizes(layers)
    ):
        return "settings for each layer (per_layer_config)"
    activation = config.get("hidden_act", "silu")
    if activation not in ("silu", "swish") and "hidden_act" not in traits.config_fields:
        return f"the activation {activation}"
    if "hidden_activation" in traits.config_fields and (activation := config.get("hidden_activation", _GELU)) != _GELU:
        return f"the activation {activation} (hidden_activation)"
    if kinds := set(_names(config, "layer_types")) - set(traits.layer_types):
        return f"layers of type {min(kinds)}"
    if isinstance(rope := config.get("rope_scaling") or config.get("rope_parameters"), dict):
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        if by_layer_type and not traits.has_rope_by_layer_type:
            return "a RoPE variant for each layer"
        for each in by_layer_type or [rope]:
            rope_type = each.get("rope_type", each.get("type", "default"))
            if rope_type not in (*_ROPE_TYPES, *traits.old_rope_types):
                return f"the RoPE variant {rope_type}"
        config = {**rope, **config}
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


def _may_be_known(model_type: str) -> bool:
    """Searches transformers' lists of models as text, so that a wrong type is refused without importing them."""
    spec = importlib.util.find_spec("transformers")
    lists = list(Path(spec.origin).parent.glob("models/auto/*.py")) if spec and spec.origin else []
    return not lists or any(json.dumps(model_type).encode() in file.read_bytes() for file in lists)


def _find_beyond_attention(folder: Path, config: Mapping[str, Any]) -> str | None:
    if isinstance(config.get("quantization"), dict) or read_quantization(folder, config):
        return "quantized weights"
    tasks = r"For(?!CausalLM|ConditionalGeneration)[A-Z]"
    if others := [name for name in _names(config, "architectures") if re.search(tasks, name)]:
        return f"the architecture {others[0]}"
    if config.get("is_encoder_decoder") or config.get("add_cross_attention"):
        return "an encoder beside its decoder"
    if config.get("model_type") in _RECURRENT:
        return "recurrent layers"
    if kinds := set(_names(config, "layer_types")) - {*Family.layer_types, "attention"}:  # the last is Granite 4's
        return f"layers of type {min(kinds)}"
    for name, feature in _BEYOND_ATTENTION.items():
        if config.get(name):
            return f"{feature} ({name})"
    for name, value in config.items():
        if isinstance(value, int) and value > _MAX_MODULES and _MODULE_COUNTS.fullmatch(name):
            return f"more than {_MAX_MODULES} of {name}"
    return None


def _sets_only_head_sizes(layers: object) -> bool:
    return isinstance(layers, dict) and all(
        isinstance(own, dict) and own.keys() <= {"head_dim", "num_key_value_heads"} for own in layers.values()
    )


def _names(config: Mapping[str, Any], key: str) -> list[str]:
    return list(map(str, value)) if isinstance(value := config.get(key), list) else []
