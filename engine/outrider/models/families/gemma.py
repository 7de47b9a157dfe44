"""Gemma 2, 3 and 4: norms around each block, a GELU gate, and layers that mostly slide."""

from dataclasses import replace
from typing import Any

from outrider.models.config import GELU_TANH, LayerSpec, ModelConfig, MoeSpec
from outrider.models.families.base import Family, positive_integer, positive_number, read_moe, window_by_layer_type

# support.py checks `hidden_activation` and `use_bidirectional_attention`, before any weights are downloaded.
_FIELDS = (
    *("attention_bias", "final_logit_softcapping", "hidden_activation", "use_bidirectional_attention"),
    *("layer_types", "sliding_window"),
)


def _adapt_layer(layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
    bias, window = hf_config.attention_bias, window_by_layer_type(hf_config, index)
    return replace(
        layer, activation=GELU_TANH, has_output_norms=True, qkv_bias=bias, output_bias=bias, sliding_window=window
    )


def _adapt_model(model: ModelConfig, hf_config: Any) -> ModelConfig:
    cap = _read_cap(hf_config, "final_logit_softcapping")
    return replace(model, embedding_multiplier=model.hidden_size**0.5, logits_cap=cap)


def _read_cap(hf_config: Any, name: str) -> float | None:
    return None if getattr(hf_config, name) is None else positive_number(hf_config, name)


class Gemma2(Family):
    model_types = ("gemma2",)
    # Published configs have a `hidden_act` too, which transformers ignores.
    config_fields = (*_FIELDS, "query_pre_attn_scalar", "attn_logit_softcapping", "hidden_act")

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        scale = positive_number(hf_config, "query_pre_attn_scalar") ** -0.5
        cap = _read_cap(hf_config, "attn_logit_softcapping")
        return replace(_adapt_layer(layer, hf_config, index), attention_scale=scale, attention_cap=cap)

    def adapt_model(self, model: ModelConfig, hf_config: Any) -> ModelConfig:
        return replace(_adapt_model(model, hf_config), norm_offset=1.0)


class Gemma3(Gemma2):
    model_types = ("gemma3_text",)
    has_rope_by_layer_type = True

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        if hf_config.attn_logit_softcapping is not None:  # servers differ on whether it counts
            raise ValueError("attn_logit_softcapping must be null in Gemma 3")
        return replace(super().adapt_layer(layer, hf_config, index), qk_norm=True)


class Gemma4(Family):
    model_types = ("gemma4_text", "gemma4_unified_text")
    config_fields = (
        *_FIELDS,
        *("per_layer_config", "attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"),
        *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
    )
    has_rope_by_layer_type = True

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        layer, source = _adapt_layer(layer, hf_config, index), _find_kv_source(hf_config, index)
        return replace(
            layer,
            attention_scale=1.0,
            qk_norm=True,
            value_norm=True,
            values_from_keys=hf_config.attention_k_eq_v and layer.sliding_window is None,
            kv_source=source,
            intermediate_size=layer.intermediate_size * (1 + (hf_config.use_double_wide_mlp and source is not None)),
            moe=_read_moe(hf_config) if getattr(hf_config, "enable_moe_block", False) else None,
            has_layer_scalar=True,
        )

    def adapt_model(self, model: ModelConfig, hf_config: Any) -> ModelConfig:
        if not getattr(hf_config, "hidden_size_per_layer_input", 0):
            return _adapt_model(model, hf_config)
        if hf_config.vocab_size_per_layer_input != model.vocab_size:
            raise ValueError("vocab_size_per_layer_input must equal vocab_size")
        size = positive_integer(hf_config, "hidden_size_per_layer_input")
        return replace(_adapt_model(model, hf_config), layer_input_size=size)

    def is_needless(self, name: str, model: ModelConfig) -> bool:
        """Published files have key and value weights in the layers that read another's."""
        sharing = (index for index, layer in enumerate(model.layers) if layer.kv_source is not None)
        return name.startswith(tuple(f"model.layers.{index}.self_attn.{kind}_" for index in sharing for kind in "kv"))


def _find_kv_source(hf_config: Any, index: int) -> int | None:
    """The last layer of the same type that has keys and values of its own."""
    kinds, num_owners = hf_config.layer_types, hf_config.num_hidden_layers - hf_config.num_kv_shared_layers
    if index < num_owners:
        return None
    if not (sources := [other for other in range(num_owners) if kinds[other] == kinds[index]]):
        raise ValueError(f"num_kv_shared_layers leaves no {kinds[index]} layer with keys and values of its own")
    return sources[-1]


def _read_moe(hf_config: Any) -> MoeSpec:
    moe = read_moe(hf_config, "num_experts", "top_k_experts", "moe_intermediate_size")
    return replace(moe, is_beside_mlp=True, router_module="router.proj", experts_module="experts")
