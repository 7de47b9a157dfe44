"""A head's config.json, in either published layout. It does not import torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.json_files import read_json
from outrider.model_files.layout import CONFIG, QUANTIZATION_KEYS, without_file_names
from outrider.models.families.base import find_family
from outrider.models.mtp_layout import MTP_FORMAT_KEY, check_mtp_format
from outrider.models.support import check_support, unsupported

FORMAT_KEY, FORMAT_VERSION = "outrider_head", 1  # marks a head whose output layer is rows of the target's
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_VARIANTS = ("norm_before_fc", "fc_norm", "norm_output", "parallel_drafting")
_UNSUPPORTED_FLAGS = (*_VARIANTS, "attention_bias", "mlp_bias")
# What the speculators layout keeps outside the layer's config.
OUTER_KEYS = (FORMAT_KEY, AUX_LAYERS_KEY, "draft_vocab_size", "target_hidden_size", "norm_before_residual", *_VARIANTS)
# In a nested eagle_config these must be true, and any other flag false.
_EAGLE_3_FLAGS = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
_SLIDING = ["sliding_attention"]
_EXPORTED_POSITIONS = 1 << 17  # vLLM builds a RoPE table of this length


def is_head(config: Mapping[str, object]) -> bool:
    """Whether a config.json describes a head on a target's hidden states, rather than a whole model."""
    markers = ("draft_vocab_size", "speculators_model_type", "medusa_num_heads", MTP_FORMAT_KEY)
    return any(key in config for key in markers) or "eagle" in str(config.get("architectures")).lower()


def to_original_layout(folder: Path) -> dict[str, Any]:
    """The folder's config, with what the speculators layout nests brought to the top."""
    content = without_file_names(read_json(folder / CONFIG))
    if "speculators_model_type" not in content:
        return _without_sliding_window(content)
    if (kind := content["speculators_model_type"]) != "eagle3":
        raise StartupError(f"{folder} is a speculator of the type {kind!r}; only eagle3 is supported")
    if not isinstance(layer := content.get("transformer_layer_config"), dict):
        raise StartupError(f"{folder / CONFIG} has no transformer_layer_config")
    return _without_sliding_window(
        layer
        | {key: content[key] for key in OUTER_KEYS if key in content}
        | {"architectures": ["LlamaForCausalLMEagle3"]}
    )


def with_sliding_window(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the config for other servers, which stop drafting at `max_position_embeddings` or attend past it.

    Here that field is the window of a head that Outrider made. The head was never trained on a longer distance.
    """
    if FORMAT_KEY not in content:
        return content
    window = {"sliding_window": content["max_position_embeddings"], "layer_types": _SLIDING}
    return content | window | {"max_position_embeddings": _EXPORTED_POSITIONS}


def _without_sliding_window(content: dict[str, Any]) -> dict[str, Any]:
    if FORMAT_KEY not in content or content.get("layer_types") != _SLIDING:
        return content
    kept = {key: value for key, value in content.items() if key not in ("sliding_window", "layer_types")}
    return kept | {"max_position_embeddings": content.get("sliding_window")}


def default_aux_layers(num_layers: int) -> list[int]:
    """The low, middle and high layers whose inputs an EAGLE-3 head reads, unless its config names others."""
    return [min(2, num_layers), num_layers // 2, max(0, num_layers - 3)]


def as_layer_config(content: Mapping[str, Any]) -> dict[str, Any]:
    """A head's config as that of a model with one layer."""
    return {"model_type": "llama", **content, "architectures": None}


def check_head_support(folder: Path, content: Mapping[str, Any]) -> None:
    if MTP_FORMAT_KEY in content:
        check_mtp_format(folder, content)
    elif feature := _find_unsupported(content):
        raise unsupported(folder, feature)
    else:
        check_support(folder, as_layer_config(content))


def _find_unsupported(content: Mapping[str, Any]) -> str | None:
    if content.get(FORMAT_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        return f"format {content[FORMAT_KEY]!r} of a later release"
    if "medusa_num_heads" in content and FORMAT_KEY not in content:
        return "the layout of the published Medusa heads"
    if not find_family(content.get("model_type", "llama")):
        return f"a layer of the type {content['model_type']!r}"
    if key := next((key for key in QUANTIZATION_KEYS if content.get(key)), None):
        return f"quantized weights in a head ({key})"
    nested = content.get("eagle_config") or {}
    if not isinstance(nested, dict):
        return "an eagle_config that is not an object"
    flags = [flag for flag in _UNSUPPORTED_FLAGS if content.get(flag)]
    flags += [f"eagle_config.{key}" for key in _EAGLE_3_FLAGS if not nested.get(key, True)]
    flags += [f"eagle_config.{key}" for key in nested if nested[key] and key not in (AUX_LAYERS_KEY, *_EAGLE_3_FLAGS)]
    return flags[0] if flags else None
