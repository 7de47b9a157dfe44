"""The base class of model families, and the registry that finds them. It imports neither torch nor transformers."""

import importlib
import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from outrider.models.config import LayerSpec, ModelConfig, MoeSpec

# A text model needs none of these: buffers that older transformers saved, and the encoders of a multimodal model.
IGNORED_TENSORS = re.compile(
    r"(^|\.)(position_ids$|(rotary_emb|vision_tower|vision_model|vision_embedder|visual|audio_tower"
    r"|multi_modal_projector|embed_vision|embed_audio)\.)"
)
# Where a multimodal checkpoint has its text decoder.
# Some releases of transformers repeat `language_model.` when they save a fine-tune.
_WRAPPED = re.compile(r"^(model\.)?(language_model\.)+")
# The multimodal models whose text decoder is a plain causal model, each with the type that the decoder has by default.
_WRAPPERS = {"mistral3": "mistral"} | {
    name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
}
_MAX_SIZE = 1 << 20  # of the widths and counts that only some families have
_registry: dict[str, "Family"] = {}


class Family:
    """Says how a family differs from the plain decoder. `hf_config` is config.json as transformers loads it.

    A method raises ValueError, with the field's name, for a value that it cannot use.
    """

    model_types: ClassVar[tuple[str, ...]]
    # The config fields that its methods read. Any other field that would change the maths is refused by name.
    config_fields: ClassVar[tuple[str, ...]] = ()
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    has_rope_by_layer_type: ClassVar[bool] = False
    old_rope_types: ClassVar[tuple[str, ...]] = ()  # which its class in transformers renames
    renamed: ClassVar[Mapping[str, str]] = {}  # parts of stored tensors' names, and what the decoder calls them

    def __init_subclass__(cls) -> None:
        _registry.update({model_type: cls() for model_type in vars(cls)["model_types"]})

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        """`layer` has the config's sizes and RoPE, full attention, and no biases."""
        return layer

    def adapt_model(self, model: ModelConfig, hf_config: Any) -> ModelConfig:
        return model

    def rename_tensor(self, stored_name: str) -> str | None:
        """Returns the name that the decoder reads a stored tensor by, or None if the model does not use it."""
        if IGNORED_TENSORS.search(stored_name):
            return None
        stored_name = _WRAPPED.sub(r"\1", stored_name)
        for stored, own in self.renamed.items():
            stored_name = stored_name.replace(stored, own)
        # A bare decoder is saved without the `model.` prefix, and a wrapped model with one more.
        if stored_name.startswith(("model.model.", "model.lm_head.")):
            return stored_name.removeprefix("model.")
        return f"model.{stored_name}" if stored_name.startswith(("embed_tokens.", "layers.", "norm.")) else stored_name

    def is_needless(self, name: str, model: ModelConfig) -> bool:
        """Whether this model, unlike others of the family, may have a tensor of this name and leave it unread."""
        return False


@cache
def registered_families() -> Mapping[str, Family]:
    """Returns the families by the `model_type` of config.json."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _registry


def find_family(model_type: object) -> Family | None:
    return registered_families().get(model_type) if isinstance(model_type, str) else None


def has_family(config: Mapping[str, Any]) -> bool:
    """Whether an adapter describes this config.json's model. If not, transformers' modules may run it."""
    return find_family(text_settings(config).get("model_type")) is not None


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return isinstance(kind := config.get("model_type"), str) and kind in _WRAPPERS


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a config.json that describes the text decoder."""
    if not is_multimodal(config):
        return config
    nested = config.get("text_config")
    return {"model_type": _WRAPPERS[config["model_type"]], **(nested if isinstance(nested, dict) else {})}


def positive_integer(hf_config: Any, name: str) -> int:
    if type(value := getattr(hf_config, name, None)) is not int or not 0 < value <= _MAX_SIZE:
        raise ValueError(f"{name} must be an integer from 1 to {_MAX_SIZE}, not {value!r:.100}")
    return value


def read_moe(
    hf_config: Any,
    count: str = "num_local_experts",
    top_k: str = "num_experts_per_tok",
    size: str = "intermediate_size",
) -> MoeSpec:
    """Takes the names of the config's fields."""
    num_experts, num_chosen, width = (positive_integer(hf_config, name) for name in (count, top_k, size))
    if num_chosen > num_experts:
        raise ValueError(f"{top_k} is {num_chosen}, but {count} is only {num_experts}")
    return MoeSpec(num_experts=num_experts, top_k=num_chosen, intermediate_size=width)


def positive_number(hf_config: Any, name: str) -> float:
    if not isinstance(value := getattr(hf_config, name), int | float) or not 0 < value < 1e30:
        raise ValueError(f"{name} must be a positive number, not {value!r:.100}")
    return float(value)


def window_by_layer_type(hf_config: Any, index: int) -> int | None:
    """The sliding window of one layer, for a family whose config has `layer_types`."""
    return hf_config.sliding_window if hf_config.layer_types[index] == "sliding_attention" else None
