"""Reads a checkpoint's config.json into a ModelConfig. What the decoder cannot run is refused by name."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from outrider.errors import StartupError
from outrider.model_files.generation_config import read_generation_config
from outrider.model_files.gguf.model import is_gguf
from outrider.model_files.layout import CONFIG, check_companions, read_stated_config
from outrider.models.config import LayerSpec, ModelConfig
from outrider.models.fallback.trace import ModelTrace
from outrider.models.families.base import Family, find_family, has_family, is_multimodal, text_settings
from outrider.models.rope import count_positions, read_rope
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
# transformers makes lists this long.
_LIMITS = {"num_hidden_layers": 4096, "head_dim": 1 << 16, "num_labels": 1 << 20}
_PART_LIMITS = dict.fromkeys(("num_hidden_layers", "num_layers", "depth"), 4096) | {"num_labels": 1 << 20}
_COMMON_FIELDS = (*_SIZES, "hidden_act", "rms_norm_eps", "rope_parameters", "tie_word_embeddings", "eos_token_id")
_FIELDS_WITHOUT_EFFECT = (
    "attention_dropout",
    "bos_token_id",
    "embd_pdrop",
    "initializer_range",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "resid_pdrop",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "use_cache",
)


def read_hf_config(folder: Path, content: Mapping[str, Any] | None = None) -> Any:
    """Returns transformers' config, which fills in defaults and older spellings. `content` stands in for the file."""
    stated = read_stated_config(folder) if content is None else content
    is_on_disk = content is None and not is_gguf(folder)
    for settings, name in product((stated, text_settings(stated)), (*_SIZES, "num_labels")):
        value, low, high = settings.get(name), int(name != "num_labels"), _LIMITS.get(name, _MAX_SIZE)
        if isinstance(value, int) and not low <= value <= high:
            raise StartupError(f"{_config_file(folder)}: {name} must be from {low} to {high}, not {value!r:.100}")
    for (key, settings), (name, high) in product(_find_parts(stated), _PART_LIMITS.items()):
        if isinstance(value := settings.get(name), int) and value > high:
            raise StartupError(f"{_config_file(folder)}: {key:.100}.{name} must be at most {high}, not {value!r:.100}")
    try:
        if is_on_disk:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return AutoConfig.for_model(**stated)
    except Exception as error:  # its validators raise many kinds
        if is_on_disk:
            check_companions(folder, thoroughly=True)
        raise StartupError(f"cannot read {_config_file(folder)}: {' '.join(str(error).split()):.500}") from error


def read_config(folder: Path, content: Mapping[str, Any] | None = None) -> ModelConfig:
    """`content` stands in for the folder's file."""
    stated = read_stated_config(folder) if content is None else content
    check_support(folder, stated)
    if not has_family(stated):
        return replace(read_trace(folder).config, end_tokens=_read_end_tokens(stated, folder))
    whole = read_hf_config(folder, content)
    check_support(folder, loaded := whole.to_dict())  # it may have read another file, named in configuration_files
    hf_config = whole.text_config if is_multimodal(loaded) else whole
    if (family := find_family(hf_config.model_type)) is None:
        raise unsupported(folder, f"the model type {hf_config.model_type}")
    for name, default in unread_fields(type(hf_config), family).items():
        if getattr(hf_config, name) != default:
            raise unsupported(folder, f"{name} in a {hf_config.model_type} model")
    if not hf_config.rms_norm_eps >= 0:
        raise StartupError(f"{_config_file(folder)}: rms_norm_eps must not be negative or NaN")
    config = ModelConfig(
        vocab_size=hf_config.vocab_size,
        hidden_size=hf_config.hidden_size,
        layers=_read_layers(folder, hf_config, family),
        max_positions=min(count_positions(hf_config), _MAX_SIZE),
        norm_epsilon=hf_config.rms_norm_eps,
        ties_embeddings=any(getattr(each, "tie_word_embeddings", False) for each in (whole, hf_config)),
        model_type=hf_config.model_type,
        end_tokens=_read_end_tokens(stated, folder),
    )
    try:
        return family.adapt_model(config, hf_config)
    except ValueError as error:
        raise StartupError(f"{_config_file(folder)}: {error}") from error


def read_trace(folder: Path) -> ModelTrace:
    """For a model that has no family. It needs only config.json."""
    return _read_trace(folder, json.dumps(read_stated_config(folder)))


@lru_cache(4)  # a process opens one model many times
def _read_trace(folder: Path, content: str) -> ModelTrace:
    from outrider.models.fallback.tracing import trace_model  # transformers' modules take seconds to import

    if has_family((hf_config := read_hf_config(folder)).to_dict()):  # transformers has changed the stated type
        raise unsupported(folder, f"another model type than {hf_config.model_type} for that architecture")
    return trace_model(folder, hf_config)


def unread_fields(config_class: type[PreTrainedConfig], family: Family) -> dict[str, Any]:
    """The fields of a family's class in transformers that nothing here reads, with their defaults.

    There are none, unless an adapter is incomplete or a later transformers has added one.
    """
    known = {*_COMMON_FIELDS, *_FIELDS_WITHOUT_EFFECT, *family.config_fields}
    known.update(field.name for field in fields(PreTrainedConfig))
    return {field.name: field.default for field in fields(config_class) if field.name not in known}


def _read_layers(folder: Path, hf_config: Any, family: Family) -> tuple[LayerSpec, ...]:
    @cache
    def read_plain(layer_type: str | None) -> LayerSpec:
        has_own_sizes = "per_layer_config" in family.config_fields
        sizes = hf_config.per_layer_config[layer_type] if has_own_sizes else hf_config
        return _read_plain_layer(folder, sizes, layer_type, is_partial="partial_rotary_factor" in family.config_fields)

    layers = []
    for index in range(hf_config.num_hidden_layers):
        try:
            plain = read_plain(hf_config.layer_types[index] if family.has_rope_by_layer_type else None)
            layer = family.adapt_layer(plain, hf_config, index)
        except ValueError as error:
            raise StartupError(f"{_config_file(folder)}: {error}") from error
        if layer.sliding_window is not None:
            _require_positive(folder, "sliding_window", layer.sliding_window)
            layer = replace(layer, sliding_window=min(layer.sliding_window, _MAX_SIZE - 1))
        layers.append(layer)
    return tuple(layers)


def _read_plain_layer(folder: Path, hf_config: Any, layer_type: str | None, *, is_partial: bool) -> LayerSpec:
    head_dim = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // hf_config.num_attention_heads
    _require_positive(folder, "head_dim", head_dim)
    _require_positive(folder, "num_key_value_heads", hf_config.num_key_value_heads)
    if head_dim % 2 or head_dim > _LIMITS["head_dim"]:
        raise unsupported(folder, "an odd head_dim" if head_dim % 2 else f"a head_dim of {head_dim}")
    if hf_config.num_attention_heads % hf_config.num_key_value_heads:
        raise unsupported(folder, "a num_key_value_heads that does not divide num_attention_heads")
    return LayerSpec(
        num_heads=hf_config.num_attention_heads,
        num_kv_heads=hf_config.num_key_value_heads,
        head_dim=head_dim,
        intermediate_size=getattr(hf_config, "intermediate_size", 0),  # a model may have only experts
        attention_scale=1 / math.sqrt(head_dim),
        rope=read_rope(hf_config, layer_type, head_dim, _config_file(folder), is_partial=is_partial),
    )


def _find_parts(config: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The nested configs, such as a vision tower's. transformers builds them although nothing here runs them."""
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict):
            yield key, part
            yield from _find_parts(part)


def _config_file(folder: Path) -> Path:
    return folder if is_gguf(folder) else folder / CONFIG


def _require_positive(folder: Path, name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise StartupError(f"{_config_file(folder)}: {name} must be a positive integer, not {value!r:.100}")


def _read_end_tokens(stated: Mapping[str, Any], folder: Path) -> frozenset[int]:
    """Returns only those that a file states: the family's default is an ordinary token in most vocabularies."""
    values = [
        content.get("eos_token_id") for content in (stated, text_settings(stated), read_generation_config(folder))
    ]
    lists = [value if isinstance(value, list) else [value] for value in values]
    return frozenset(token for tokens in lists for token in tokens if isinstance(token, int))
