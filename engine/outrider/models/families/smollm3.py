"""SmolLM3: a Llama in which some layers, by default every fourth, have no RoPE."""

from dataclasses import replace
from typing import Any

from outrider.models.config import LayerSpec
from outrider.models.families.base import window_by_layer_type
from outrider.models.families.llama import Llama


class SmolLM3(Llama):
    model_types = ("smollm3",)
    # transformers derives the two lists from the other fields where a config lacks them.
    config_fields = (
        *Llama.config_fields,
        *("no_rope_layers", "no_rope_layer_interval"),
        *("layer_types", "sliding_window", "use_sliding_window"),
    )

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        if index >= len(hf_config.no_rope_layers):
            raise ValueError("no_rope_layers must have an entry for each layer")
        has_rope = hf_config.no_rope_layers[index]  # despite the field's name, 1 means that the layer has RoPE
        return replace(
            super().adapt_layer(layer, hf_config, index),
            rope=layer.rope if has_rope else None,
            sliding_window=window_by_layer_type(hf_config, index),
        )
