"""Tiny random checkpoints of model types that have no family, and so run through transformers' modules."""

import copy
from dataclasses import fields

import torch
from transformers import CONFIG_MAPPING

from outrider.models.fallback.modules import find_model_class
from tests import tiny

# Each applies to the types whose config has such a field.
_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), tiny.VOCAB_SIZE),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "embedding_size", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "n_inner", "dff"), 96),
    **dict.fromkeys(("ffn_hidden_size", "dense_intermediate_size"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 40),
    **dict.fromkeys(("expert_ffn_hidden_size",), 40),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"), 4),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "num_key_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("head_dim", "kv_channels", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 512),
    **dict.fromkeys(("initializer_range", "init_std"), 0.1),
    "v_head_dim": 12,
    "sliding_window": 9,
    "pad_token_id": tiny.SECOND_END,
    "bos_token_id": tiny.START,
    "eos_token_id": tiny.END,
}
# What a type needs beside those, or the odd features of its published models.
_OWN = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 40},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"hidden_size_per_layer_input": 8, "laurel_rank": 4},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "qwen2_moe": {"use_sliding_window": True, "max_window_layers": 2},  # only its mask has the window
    "vaultgemma": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def build_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    own = {field.name for field in fields(kind)}
    settings = {name: value for name, value in _SIZES.items() if name in own}
    if "kv_lora_rank" in own:  # latent attention expands to a key for each head
        settings |= {name: value for name, value in (("num_key_value_heads", 4), ("head_dim", 8)) if name in own}
    return kind(**copy.deepcopy(settings | _OWN.get(model_type, {}) | overrides))


def build_llava(text_type):
    vision = _VISION | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    return CONFIG_MAPPING["llava"](text_config=build_config(text_type).to_dict(), vision_config=vision)


def build_model(config, seed=0):
    torch.manual_seed(seed)
    config._attn_implementation = config._experts_implementation = "eager"
    return tiny.vary_vectors(find_model_class(config)(config))


def write_model(folder, model_type, seed=0, **overrides):
    return tiny.save(build_model(build_config(model_type, **overrides), seed), folder)
