"""Qwen2 has biases on its queries, keys and values. Qwen3 has a norm on each query and key head."""

from dataclasses import replace
from typing import Any, ClassVar

from outrider.models.config import LayerSpec
from outrider.models.families.base import Family, positive_integer, read_moe, window_by_layer_type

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


class Qwen3Vl(Family):
    """For text, its RoPE over three axes is the ordinary one."""

    model_types = ("qwen3_vl_text",)
    config_fields: ClassVar[tuple[str, ...]] = ("attention_bias",)

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(layer, qk_norm=True, qkv_bias=hf_config.attention_bias, output_bias=hf_config.attention_bias)


class Qwen3Moe(Qwen3Vl):
    model_types = ("qwen3_moe",)
    config_fields = (
        *("attention_bias", "use_qk_norm", "sliding_window", "use_sliding_window"),
        *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
        *("decoder_sparse_step", "mlp_only_layers"),
    )

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        layer = replace(super().adapt_layer(layer, hf_config, index), sliding_window=hf_config.sliding_window)
        if index in hf_config.mlp_only_layers or (index + 1) % positive_integer(hf_config, "decoder_sparse_step"):
            return layer
        moe = read_moe(hf_config, "num_experts", "num_experts_per_tok", "moe_intermediate_size")
        return replace(layer, moe=replace(moe, renormalizes=hf_config.norm_topk_prob))
