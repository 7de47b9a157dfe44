"""Qwen3.5 and the later models of its architecture: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from outrider.models.config import DeltaNetSpec, LayerSpec, ModelConfig
from outrider.models.families.base import Family, positive_integer, read_moe

# In the order of DeltaNetSpec's fields.
_DELTA_NET_FIELDS = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


class Qwen35(Family):
    model_types = ("qwen3_5_text",)
    config_fields: ClassVar[tuple[str, ...]] = (
        *_DELTA_NET_FIELDS,
        *("attention_bias", "layer_types", "partial_rotary_factor"),
    )
    layer_types = ("full_attention", "linear_attention")
    renamed: ClassVar[Mapping[str, str]] = {"model.mtp.": "mtp."}

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        bias = hf_config.attention_bias
        if hf_config.layer_types[index] == "full_attention":
            return replace(layer, qk_norm=True, has_output_gate=True, qkv_bias=bias, output_bias=bias)
        delta_net = DeltaNetSpec(*(positive_integer(hf_config, name) for name in _DELTA_NET_FIELDS))
        if delta_net.num_value_heads % delta_net.num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        return replace(layer, delta_net=delta_net)

    def adapt_model(self, model: ModelConfig, hf_config: Any) -> ModelConfig:
        return replace(model, norm_offset=1.0)

    def is_needless(self, name: str, model: ModelConfig) -> bool:
        """The MTP layer is a drafter, and no part of the target."""
        return name.startswith("mtp.")


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe_text",)
    config_fields = (
        *Qwen35.config_fields,
        *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"),
    )

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        moe = read_moe(hf_config, "num_experts", "num_experts_per_tok", "moe_intermediate_size")
        moe = replace(moe, shared_size=positive_integer(hf_config, "shared_expert_intermediate_size"))
        return replace(super().adapt_layer(layer, hf_config, index), moe=moe)
