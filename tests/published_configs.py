"""The fields of published models' config.json files that bear on loading, in those files' own spellings.

Fields at transformers' defaults are mostly left out, and Phi's lists of RoPE factors have only their real lengths.
"""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _sizes(model_type, *sizes):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return {"model_type": model_type, **dict(zip([*names.split(), "max_position_embeddings"], sizes, strict=True))}


def _wrap(model_type, name, text_config, **outer):
    architectures = [f"{name}ForConditionalGeneration"]
    return {"model_type": model_type, "architectures": architectures, "text_config": text_config, **outer}


def _longrope(name, pairs):
    return {"type": name, "short_factor": [1.0] * pairs, "long_factor": [2.0] * pairs}


_GEMMA3 = {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
_GEMMA4 = {
    **{"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0, "expert_intermediate_size": None},
    **{"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "tie_word_embeddings": True},
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
_GEMMA4_LARGE |= {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 0}
_PHI = {"attention_bias": False, "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "rope_theta": 1e4}
_PHI |= {"original_max_position_embeddings": 4096}
_QWEN35 = {
    **{"head_dim": 256, "attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": []},
    **{"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}
_QWEN35_MOE = _sizes("qwen3_5_moe_text", 2048, None, 40, 16, 2, 248320, 262144) | _QWEN35
del _QWEN35_MOE["intermediate_size"]

CONFIGS = {
    "gemma-2-9b": _sizes("gemma2", 3584, 14336, 42, 16, 8, 256000, 8192)
    | {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid", "sliding_window_size": 4096}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "head_dim": 256, "sliding_window": 4096},
    "gemma-3-1b": _sizes("gemma3_text", 1152, 6912, 26, 4, 1, 262144, 32768)
    | {"rope_local_base_freq": 10000, "rope_scaling": None, "rope_theta": 1000000, "cache_implementation": "hybrid"}
    | {"attn_logit_softcapping": None, "sliding_window": 512, "sliding_window_pattern": 6},
    "gemma-3-4b": _wrap(
        "gemma3", "Gemma3", _GEMMA3 | {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    ),
    "gemma-3-27b": _wrap(
        "gemma3",
        "Gemma3",
        _GEMMA3
        | {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "head_dim": 128}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 168},
        eos_token_id=[1, 106],
    ),
    "gemma-4-E2B": _wrap(
        "gemma4",
        "Gemma4",
        _sizes("gemma4_text", 1536, 6144, 35, 8, 1, 262144, 131072)
        | _GEMMA4
        | {"layer_types": ([SLIDING] * 4 + [FULL]) * 7, "num_global_key_value_heads": None}
        | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 256},
        audio_config={"model_type": "gemma4_audio", "attention_chunk_size": 12},
    ),
    "gemma-4-26B-A4B": _wrap(
        "gemma4",
        "Gemma4",
        _sizes("gemma4_text", 2816, 2112, 30, 16, 8, 262144, 262144)
        | _GEMMA4_LARGE
        | {"num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
    "gemma-4-31B": _wrap(
        "gemma4",
        "Gemma4",
        _sizes("gemma4_text", 5376, 21504, 60, 32, 16, 262144, 262144)
        | _GEMMA4_LARGE
        | {"num_global_key_value_heads": 4},
        audio_config=None,
    ),
    "Phi-3-mini-4k": _sizes("phi3", 3072, 8192, 32, 32, 32, 32064, 4096) | _PHI | {"sliding_window": 2047},
    "Phi-3-mini-128k, first release": _sizes("phi3", 3072, 8192, 32, 32, 32, 32064, 131072)
    | _PHI
    | {"rope_scaling": _longrope("su", 48), "sliding_window": 262144},
    "phi-4": _sizes("phi3", 5120, 17920, 40, 40, 10, 100352, 16384)
    | {"original_max_position_embeddings": 16384, "rope_scaling": None, "rope_theta": 250000, "sliding_window": None},
    "Phi-4-mini": _sizes("phi3", 3072, 8192, 32, 24, 8, 200064, 131072)
    | _PHI
    | {"partial_rotary_factor": 0.75, "rope_scaling": _longrope("longrope", 48), "sliding_window": 262144}
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "tie_word_embeddings": True},
    "Ministral-3-8B": _wrap(
        "mistral3",
        "Mistral3",
        _sizes("ministral3", 4096, 14336, 34, 32, 8, 131072, 262144)
        | {"head_dim": 128, "sliding_window": None}
        | {
            "rope_parameters": {"type": "yarn", "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0}
            | {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
            | {"mscale": 1.0, "mscale_all_dim": 1.0}
        },
        quantization_config={"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "Mistral-Small-3.1": _wrap(
        "mistral3",
        "Mistral3",
        _sizes("mistral", 5120, 32768, 40, 32, 8, 131072, 131072)
        | {"head_dim": 128, "rope_theta": 1e9, "sliding_window": None},
        vision_config={"model_type": "pixtral", "head_dim": 64, "hidden_act": "silu", "rope_theta": 1e4},
    ),
    "Mixtral-8x7B": _sizes("mixtral", 4096, 14336, 32, 32, 8, 32000, 32768)
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6, "router_aux_loss_coef": 0.02},
    "Qwen3-30B-A3B": _sizes("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960)
    | {"head_dim": 128, "rope_theta": 1e6, "max_window_layers": 48, "use_sliding_window": False, "mlp_only_layers": []}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3-VL-2B": _wrap(
        "qwen3_vl",
        "Qwen3VL",
        _sizes("qwen3_vl_text", 2048, 6144, 28, 16, 8, 151936, 262144)
        | {"head_dim": 128, "rope_theta": 5000000, "tie_word_embeddings": True}
        | {"rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}},
        vision_config={"model_type": "qwen3_vl", "depth": 24},
    ),
    "Qwen3.6-27B": _wrap(
        "qwen3_5",
        "Qwen3_5",
        _sizes("qwen3_5_text", 5120, 17408, 64, 24, 4, 248320, 262144)
        | _QWEN35
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "output_gate_type": "swish"},
        vision_config={"model_type": "qwen3_5", "depth": 27},
    ),
    "Qwen3.5-35B-A3B-FP8": _wrap(
        "qwen3_5_moe",
        "Qwen3_5Moe",
        _QWEN35_MOE | {"num_experts": 256, "num_experts_per_tok": 8, "layer_types": ([LINEAR] * 3 + [FULL]) * 10},
        quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    ),
    "gpt-oss-20b": _sizes("gpt_oss", 2880, 2880, 24, 64, 8, 201088, 131072)
    | {"experts_per_token": 4, "initial_context_length": 4096, "num_local_experts": 32, "rope_theta": 150000}
    | {"layer_types": [SLIDING, FULL] * 12, "quantization_config": {"quant_method": "mxfp4"}}
    | {
        "rope_scaling": {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "rope_type": "yarn", "truncate": False}
        | {"original_max_position_embeddings": 4096}
    },
}
