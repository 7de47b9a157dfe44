"""What each architecture adds to the plain config. Where a file does not say, the value is the one in llama.cpp.

Each function gets the config so far, and returns the fields to add or change.
"""

from collections.abc import Mapping
from typing import Any

from outrider.model_files.gguf.keys import Keys
from outrider.model_files.gguf.rope import ORIGINAL_CONTEXT, read_partial_rope

Config = Mapping[str, Any]
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOW, PATTERN, MLP_SIZE = "attention.sliding_window", "attention.sliding_window_pattern", "feed_forward_length"
EXPERT_SIZE, KV_HEADS = "expert_feed_forward_length", "attention.head_count_kv"
_MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}


def read_llama(keys: Keys, config: Config) -> Config:
    """The files of Mistral and Mixtral say "llama" too."""
    if config["attention_bias"] or config["mlp_bias"]:
        return {}
    window = keys.optional(WINDOW, int)
    if keys.optional("expert_count", int):
        mixtral = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "sliding_window": window}
        return {**mixtral, **read_experts(keys)}
    return {**_MISTRAL, "sliding_window": window} if window else {}


def read_mistral3(keys: Keys, config: Config) -> Config:
    """Mistral Small 3 is a plain Mistral. The queries of Ministral 3 grow with their position."""
    rope = dict(config["rope_parameters"])
    if rope["rope_type"] == "yarn" and (multiplier := keys.optional("rope.scaling.yarn_log_multiplier", float)):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    changes = {"rope_parameters": rope, "sliding_window": keys.optional(WINDOW, int)}
    if not (beta := keys.optional("attention.temperature_scale", float)):
        return {**changes, **_MISTRAL}
    period = keys.positive(ORIGINAL_CONTEXT, int, config["max_position_embeddings"])
    rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
    return changes


def read_granite(keys: Keys, config: Config) -> Config:
    keys.expect("rope.scaling.finetuned", True)  # which switches RoPE on in this architecture
    return {
        "attention_multiplier": keys.positive("attention.scale", float, config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.positive("embedding_scale", float, 1.0),
        "residual_multiplier": keys.positive("residual_scale", float, 1.0),
        "logits_scaling": keys.positive("logit_scale", float, 1.0),
    }


def read_granite_moe(keys: Keys, config: Config) -> Config:
    return {**read_granite(keys, config), **read_experts(keys)}


def read_smollm3(keys: Keys, config: Config) -> Config:
    """1 stands for a layer that has RoPE."""
    num_layers, key = config["num_hidden_layers"], "attention.rope_pattern"
    if keys.name(key) in keys.metadata.values:
        return {"no_rope_layers": list(map(int, keys.flags(key, num_layers)))}
    return {"no_rope_layers": [int(layer % 4 != 3) for layer in range(num_layers)]}


def read_phi(keys: Keys, config: Config) -> Config:
    return {
        "sliding_window": keys.optional(WINDOW, int),
        "original_max_position_embeddings": keys.positive(ORIGINAL_CONTEXT, int, config["max_position_embeddings"]),
        "rope_parameters": read_partial_rope(keys, config),
    }


def read_gpt_oss(keys: Keys, config: Config) -> Config:
    """Early files do not say that the bounds of YaRN's ramp are not rounded."""
    rope = config["rope_parameters"]
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    return {
        **read_experts(keys),
        **read_windows(keys, config, keys.positive(WINDOW, int), period=2),
        "intermediate_size": keys.size(EXPERT_SIZE, config["num_hidden_layers"], config.get("intermediate_size")),
        "attention_bias": True,
        "rope_parameters": {"truncate": False, **rope} if rope["rope_type"] == "yarn" else rope,
    }


def read_qwen3_moe(keys: Keys, config: Config) -> Config:
    size = keys.size(EXPERT_SIZE, config["num_hidden_layers"])
    return {**read_experts(keys, "num_experts"), "moe_intermediate_size": size, "norm_topk_prob": True}


def read_qwen35(keys: Keys, config: Config) -> Config:
    """The file counts the MTP layers among its own, as the last ones."""
    num_blocks, key = config["num_hidden_layers"], "attention.recurrent_layers"
    num_layers = num_blocks - (keys.optional("nextn_predict_layers", int, limit=num_blocks - 1) or 0)
    period, num_value_heads = keys.positive("full_attention_interval", int, 4), keys.positive("ssm.time_step_rank", int)
    flags = (
        keys.flags(key, num_blocks) if keys.is_list(key) else [(layer + 1) % period > 0 for layer in range(num_blocks)]
    )
    if num_value_heads % (num_key_heads := keys.positive("ssm.group_count", int)):
        raise keys.metadata.invalid(keys.name("ssm.group_count"), "must divide ssm.time_step_rank")
    attending = [layer for layer in range(num_layers) if not flags[layer]]
    return {
        "num_hidden_layers": num_layers,
        "mtp_num_hidden_layers": num_blocks - num_layers,
        "num_key_value_heads": keys.size(KV_HEADS, num_blocks, config["num_attention_heads"], attending),
        "layer_types": [LINEAR if flag else FULL for flag in flags[:num_layers]],
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": keys.positive("ssm.state_size", int),
        "linear_value_head_dim": keys.positive("ssm.inner_size", int) // num_value_heads,
        "linear_conv_kernel_dim": keys.positive("ssm.conv_kernel", int),
        "rope_parameters": (rope := read_partial_rope(keys, config)),
        "partial_rotary_factor": rope["partial_rotary_factor"],
    }


def read_qwen35_moe(keys: Keys, config: Config) -> Config:
    return {
        **read_qwen35(keys, config),
        **read_experts(keys, "num_experts"),
        "moe_intermediate_size": keys.size(EXPERT_SIZE, config["num_hidden_layers"]),
        "shared_expert_intermediate_size": keys.positive("expert_shared_feed_forward_length", int),
    }


def read_experts(keys: Keys, count: str = "num_local_experts", top_k: str = "num_experts_per_tok") -> Config:
    """Takes the names of the config's fields."""
    num_experts = keys.positive("expert_count", int)
    return {count: num_experts, top_k: keys.positive("expert_used_count", int, limit=num_experts)}


def read_windows(keys: Keys, config: Config, window: int | None, period: int) -> Config:
    """Unless the file lists the layers that slide, the last of every `period` does not."""
    layers = range(config["num_hidden_layers"])
    if keys.is_list(PATTERN):
        flags = keys.flags(PATTERN, len(layers))
    else:
        period = keys.positive(PATTERN, int, period)
        flags = [(layer + 1) % period > 0 for layer in layers]
    return {"sliding_window": window, "layer_types": [SLIDING if window and flag else FULL for flag in flags]}
