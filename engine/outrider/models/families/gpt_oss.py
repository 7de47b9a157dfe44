"""gpt-oss: attention sinks, biases everywhere, and experts with a clamped activation."""

from dataclasses import replace
from typing import Any

from outrider.models.config import Activation, LayerSpec
from outrider.models.families.base import Family, positive_number, read_moe, window_by_layer_type


class GptOss(Family):
    model_types = ("gpt_oss",)
    config_fields = (
        *("attention_bias", "layer_types", "sliding_window"),
        *("num_local_experts", "num_experts", "num_experts_per_tok", "swiglu_alpha", "swiglu_limit"),
    )

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        slope, limit = positive_number(hf_config, "swiglu_alpha"), positive_number(hf_config, "swiglu_limit")
        return replace(
            layer,
            qkv_bias=hf_config.attention_bias,
            output_bias=hf_config.attention_bias,
            sliding_window=window_by_layer_type(hf_config, index),
            has_sinks=True,
            activation=Activation(slope, limit=limit, offset=1.0),
            moe=replace(read_moe(hf_config), bias=True, router_module="mlp.router", is_interleaved=True),
        )
