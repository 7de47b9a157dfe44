"""Llama. Its `sliding_window` is not read, because transformers' Llama attends to every position whatever that says."""

from dataclasses import replace
from typing import Any, ClassVar

from outrider.models.config import LayerSpec
from outrider.models.families.base import Family


class Llama(Family):
    model_types = ("llama",)
    config_fields: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        bias = hf_config.attention_bias
        return replace(layer, qkv_bias=bias, output_bias=bias, mlp_bias=getattr(hf_config, "mlp_bias", False))
