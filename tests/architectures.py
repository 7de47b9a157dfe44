"""Tiny random checkpoints of the families that differ most from Llama, with the odd features of the published ones."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_GEMMA = {"sliding_window": 9, "head_dim": 24, "num_hidden_layers": 3, "layer_types": [_SLIDING, _SLIDING, _FULL]}
_GEMMA4 = _GEMMA | {"global_head_dim": 48, "final_logit_softcapping": 3.0}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}

DENSE = {
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"num_key_value_heads": 1, "query_pre_attn_scalar": 30}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0},
    ),
    "gemma4-small": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": tiny.VOCAB_SIZE},
    ),
    "gemma4-large": ("gemma4_unified_text", _GEMMA4_LARGE),
    "phi4": ("phi3", {"pad_token_id": None, "sliding_window": 21}),
    "phi4-mini": (
        "phi3",
        {"pad_token_id": None, "tie_word_embeddings": True, "partial_rotary_factor": 0.75}
        | {"original_max_position_embeddings": 400}
        | {"rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0] * 2, "long_factor": [4.0] * 6}},
    ),
    "ministral3": ("ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}}),
}
MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 21}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_hidden_layers": 3, "mlp_only_layers": [1]}
        | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    ),
    "granite-moe": ("granitemoe", tiny.GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 4}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4_LARGE
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9, "swiglu_limit": 1.5}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", _QWEN35),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        _QWEN35
        | {"num_experts": 6, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 48},
    ),
}
ARCHITECTURES = DENSE | MIXTURES | HYBRIDS

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
# By the multimodal model's type: its text decoder, and its other parts.
MULTIMODAL = {
    "gemma3": (DENSE["gemma3"], {"vision_config": _VISION | {"image_size": 28}, "mm_tokens_per_image": 4}),
    "gemma4": (DENSE["gemma4-small"], {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8}}),
    "mistral3": (DENSE["ministral3"], {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8}}),
    "qwen3_5": (HYBRIDS["qwen3.5"], {"vision_config": _QWEN_VISION}),
    "qwen3_vl": (
        ("qwen3_vl_text", {"rope_parameters": _QWEN35["rope_parameters"] | {"mrope_section": [4, 2, 2]}}),
        {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    ),
}


def build_architecture(name, seed=0, **overrides):
    family, settings = ARCHITECTURES[name]
    return _vary_constants(tiny.build_model(family, seed, **settings | overrides))


def write_architecture(folder, name, seed=0, **overrides):
    return tiny.save(build_architecture(name, seed, **overrides), folder)


def write_multimodal(folder, model_type):
    (family, settings), parts = MULTIMODAL[model_type]
    text_config = tiny.build_config(family, **settings).to_dict()
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text_config, initializer_range=0.15, **parts)
    return tiny.save(_vary_constants(tiny.vary_vectors(AutoModelForImageTextToText.from_config(config))), folder)


@torch.no_grad()
def _vary_constants(model):
    """transformers starts these at values that would hide a mistake, such as a state that is forgotten at once."""
    for name, tensor in model.state_dict().items():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("_bias", "sinks")):
            tensor.normal_(0, 0.3 if tensor.ndim > 1 else 1)
        elif name.endswith("A_log"):
            tensor.uniform_(-5, 0)
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            tensor *= 0.3  # its attention has no scale of its own
    return model
