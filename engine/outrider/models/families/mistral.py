"""Mistral's models: sliding-window attention, in every layer or in some."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

from outrider.models.config import LayerSpec, QueryScaling
from outrider.models.families.base import Family, positive_integer, positive_number, read_moe, window_by_layer_type


class Mistral(Family):
    model_types = ("mistral",)
    config_fields: ClassVar[tuple[str, ...]] = ("sliding_window",)

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(layer, sliding_window=hf_config.sliding_window)


class Ministral(Family):
    """What transformers makes of a Mistral whose config has `layer_types`."""

    model_types = ("ministral",)
    config_fields = ("sliding_window", "layer_types")

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(layer, sliding_window=window_by_layer_type(hf_config, index))


class Ministral3(Mistral):
    """Its queries grow with their position."""

    model_types = ("ministral3",)
    config_fields = ("sliding_window", "llama_4_scaling_beta")

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        rope = SimpleNamespace(**{"llama_4_scaling_beta": None} | hf_config.rope_parameters)
        if rope.llama_4_scaling_beta:
            period = positive_integer(rope, "original_max_position_embeddings")
            layer = replace(layer, query_scaling=QueryScaling(positive_number(rope, "llama_4_scaling_beta"), period))
        return super().adapt_layer(layer, hf_config, index)


class Mixtral(Mistral):
    model_types = ("mixtral",)
    config_fields = ("sliding_window", "num_local_experts", "num_experts", "num_experts_per_tok")
    renamed: ClassVar[Mapping[str, str]] = {
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
    }

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(super().adapt_layer(layer, hf_config, index), moe=read_moe(hf_config))
