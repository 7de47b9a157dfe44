"""What Gemma 2, 3 and 4 add to the plain config, in the form of the functions in `families`."""

from outrider.model_files.gguf.families import (
    EXPERT_SIZE,
    FULL,
    KV_HEADS,
    MLP_SIZE,
    PATTERN,
    SLIDING,
    WINDOW,
    Config,
    read_experts,
    read_windows,
)
from outrider.model_files.gguf.keys import Keys
from outrider.model_files.gguf.rope import read_base, read_proportional_rope


def read_gemma2(keys: Keys, config: Config) -> Config:
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return {
        **read_windows(keys, config, keys.positive(WINDOW, int, 4096), period=2),
        "query_pre_attn_scalar": _find_query_scalar(config, num_layers_of_27b=46),
        "attn_logit_softcapping": keys.positive("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.positive("final_logit_softcapping", float, 30.0),
    }


def read_gemma3(keys: Keys, config: Config) -> Config:
    """The file's RoPE scaling is for the full layers alone."""
    return {
        **read_windows(keys, config, keys.optional(WINDOW, int), period=6),
        "query_pre_attn_scalar": _find_query_scalar(config, num_layers_of_27b=62),
        "final_logit_softcapping": keys.optional("final_logit_softcapping", float),
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: read_base(keys, "rope.freq_base_swa")},
    }


def read_gemma4(keys: Keys, config: Config) -> Config:
    """The plain keys describe the full layers, and transformers' plain fields the sliding ones."""
    num_layers, num_heads, full_dim = config["num_hidden_layers"], config["num_attention_heads"], config["head_dim"]
    windows = read_windows(keys, config, keys.positive(WINDOW, int), period=6)
    kinds = windows["layer_types"]
    if kinds[-1] != FULL:
        raise keys.metadata.unsupported(f"a sliding window in the last layer ({keys.name(PATTERN)})")
    sliding, full = ([layer for layer in range(num_layers) if kinds[layer] == kind] for kind in (SLIDING, FULL))
    head_dim = keys.positive("attention.key_length_swa", int)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, head_dim)
    num_owners = num_layers - (keys.optional("attention.shared_kv_layers", int, limit=num_layers - 1) or 0)
    mlp_size = keys.size(MLP_SIZE, num_layers, among=list(range(num_owners)))
    own = {"head_dim": full_dim, "num_key_value_heads": keys.size(KV_HEADS, num_layers, num_heads, full)}
    changes = {
        **windows,
        "head_dim": head_dim,
        "num_key_value_heads": keys.size(KV_HEADS, num_layers, num_heads, sliding),
        "per_layer_config": {str(layer): dict(own) for layer in full},
        "attention_k_eq_v": keys.tensors.keys().isdisjoint(
            f"blk.{full[0]}.attn_{name}.weight" for name in ("v", "qkv")
        ),
        "num_kv_shared_layers": num_layers - num_owners,
        "intermediate_size": mlp_size,
        "use_double_wide_mlp": keys.size(MLP_SIZE, num_layers, among=[num_layers - 1]) != mlp_size,
        "hidden_size_per_layer_input": keys.optional("embedding_length_per_layer_input", int) or 0,
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys.optional("final_logit_softcapping", float),
        "rope_parameters": {
            FULL: read_proportional_rope(keys, full_dim),
            SLIDING: read_base(keys, "rope.freq_base_swa"),
        },
    }
    if keys.optional("expert_count", int):
        changes |= {"enable_moe_block": True, "moe_intermediate_size": keys.size(EXPERT_SIZE, num_layers)}
        changes |= read_experts(keys, "num_experts", "top_k_experts")
    return changes


def _find_query_scalar(config: Config, num_layers_of_27b: int) -> int:
    """No file holds it. Only the 27B models have one that is not the head's width."""
    is_27b = config["num_hidden_layers"] == num_layers_of_27b
    return int(config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"])
