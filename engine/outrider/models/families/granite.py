"""IBM's Granite: a Llama with constant multipliers on its embedding, attention, residual stream and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from outrider.models.config import LayerSpec, ModelConfig
from outrider.models.families.base import positive_number, read_moe
from outrider.models.families.llama import Llama


class Granite(Llama):
    model_types = ("granite",)
    config_fields: ClassVar[tuple[str, ...]] = (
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


class GraniteMoe(Granite):
    model_types = ("granitemoe",)
    config_fields = (*Granite.config_fields, "num_local_experts", "num_experts_per_tok")
    renamed: ClassVar[Mapping[str, str]] = {
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.layer.": ".router.",
    }

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        moe = replace(
            read_moe(hf_config), router_module="block_sparse_moe.router", experts_module="block_sparse_moe.experts"
        )
        return replace(super().adapt_layer(layer, hf_config, index), moe=moe)
