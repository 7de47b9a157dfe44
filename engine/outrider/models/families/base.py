"""The base class of model families, and the registry that finds them. It imports neither torch nor transformers."""

import importlib
import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from outrider.models.config import LayerSpec, ModelConfig

# A text model needs none of these: buffers that older transformers saved, and the encoders of a multimodal model.
_IGNORED_TENSORS = re.compile(
    r"(^|\.)(position_ids$|(rotary_emb|vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.)"
)
_registry: dict[str, "Family"] = {}


class Family:
    """Says how a family differs from the plain decoder. `hf_config` is config.json as transformers loads it.

    A method raises ValueError, with the field's name, for a value that it cannot use.
    """

    model_types: ClassVar[tuple[str, ...]]
    # The config fields that its methods read. Any other field that would change the maths is refused by name.
    config_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        _registry.update(dict.fromkeys(vars(cls)["model_types"], cls()))

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        """`layer` has the config's sizes and RoPE, full attention, and no biases."""
        return layer

    def adapt_model(self, model: ModelConfig, hf_config: Any) -> ModelConfig:
        return model

    def rename_tensor(self, stored_name: str) -> str | None:
        """Returns the name that the decoder reads a stored tensor by, or None if the model does not use it."""
        if _IGNORED_TENSORS.search(stored_name):
            return None
        # A bare decoder is saved without the `model.` prefix, and a wrapped model with one more.
        if stored_name.startswith(("model.model.", "model.lm_head.")):
            return stored_name.removeprefix("model.")
        return f"model.{stored_name}" if stored_name.startswith(("embed_tokens.", "layers.", "norm.")) else stored_name


@cache
def registered_families() -> Mapping[str, Family]:
    """Returns the families by the `model_type` of config.json."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _registry


def find_family(model_type: object) -> Family | None:
    return registered_families().get(model_type) if isinstance(model_type, str) else None


def positive_number(hf_config: Any, name: str) -> float:
    if not 0 < (value := getattr(hf_config, name)) < 1e30:
        raise ValueError(f"{name} must be a positive number, not {value!r:.100}")
    return float(value)


def window_by_layer_type(hf_config: Any, index: int) -> int | None:
    """The sliding window of one layer, for a family whose config has `layer_types`."""
    return hf_config.sliding_window if hf_config.layer_types[index] == "sliding_attention" else None
