"""IBM's dense Granite: a Llama with constant multipliers on its embedding, attention, residual stream and logits."""

from dataclasses import replace
from typing import Any

from outrider.models.config import LayerSpec, ModelConfig
from outrider.models.families.base import positive_number
from outrider.models.families.llama import Llama


class Granite(Llama):
    model_types = ("granite",)
    config_fields = (
        *Llama.config_fields,
        "attention_multiplier",
        "embedding_multiplier",
        "logits_scaling",
        "residual_multiplier",
    )

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(
            super().adapt_layer(layer, hf_config, index),
            attention_scale=positive_number(hf_config, "attention_multiplier"),
            residual_multiplier=positive_number(hf_config, "residual_multiplier"),
        )

    def adapt_model(self, model: ModelConfig, hf_config: Any) -> ModelConfig:
        return replace(
            model,
            embedding_multiplier=positive_number(hf_config, "embedding_multiplier"),
            logits_multiplier=1 / positive_number(hf_config, "logits_scaling"),
        )
