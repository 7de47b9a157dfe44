"""Mistral: sliding-window attention, in every layer or in some."""

from dataclasses import replace
from typing import Any

from outrider.models.config import LayerSpec
from outrider.models.families.base import Family, window_by_layer_type


class Mistral(Family):
    model_types = ("mistral",)
    config_fields = ("sliding_window",)

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(layer, sliding_window=hf_config.sliding_window)


class Ministral(Family):
    """What transformers makes of a Mistral whose config has `layer_types`."""

    model_types = ("ministral",)
    config_fields = ("sliding_window", "layer_types")

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(layer, sliding_window=window_by_layer_type(hf_config, index))
