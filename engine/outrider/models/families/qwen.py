"""Qwen2 has biases on its queries, keys and values. Qwen3 has a norm on each query and key head."""

from dataclasses import replace
from typing import Any

from outrider.models.config import LayerSpec
from outrider.models.families.base import Family, window_by_layer_type

# transformers derives `layer_types` from the other three where a config lacks it.
_WINDOW_FIELDS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")


class Qwen2(Family):
    model_types = ("qwen2",)
    config_fields = _WINDOW_FIELDS

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(layer, qkv_bias=True, sliding_window=window_by_layer_type(hf_config, index))


class Qwen3(Family):
    model_types = ("qwen3",)
    config_fields = (
        "attention_bias",
        "use_qk_norm",
        *_WINDOW_FIELDS,
    )  # some configs state the norm, which is always on

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        bias, window = hf_config.attention_bias, window_by_layer_type(hf_config, index)
        return replace(layer, qk_norm=True, qkv_bias=bias, output_bias=bias, sliding_window=window)
