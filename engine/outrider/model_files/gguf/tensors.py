"""The tensors that a GGUF model must have, under the names that transformers gives them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.json_files import StoredTensor

EMBEDDING, OUTPUT_LAYER, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
ATTENTION_MODULES = ("attn_q", "attn_k", "attn_v", "attn_output")
MLP_MODULES = ("ffn_gate", "ffn_up", "ffn_down")


def rename_tensors(
    path: Path, config: Mapping[str, Any], stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Refuses a tensor that is missing, misshapen or of no use. As in llama.cpp, only biases are optional."""
    renamed, unused = {}, stored.keys() - {ROPE_FACTORS}
    for name, key, shape in _list_tensors(config):
        if name in stored:
            if stored[name].shape != shape:
                raise StartupError(f"{path}: {name} has shape {stored[name].shape}, but its metadata implies {shape}")
            renamed[key] = stored[name]
            unused.remove(name)
        elif not name.endswith(".bias"):
            raise StartupError(f"{path} has no tensor {name}")
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise StartupError(f"{path} has the tensor {min(unused)!r:.200}{others}, which its architecture has no use for")
    return renamed


def _list_tensors(config: Mapping[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yields the GGUF name, transformers' name and the shape."""
    hidden, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
    modules: dict[str, tuple[str, tuple[int, ...]]] = {
        "attn_norm": ("input_layernorm", (hidden,)),
        "attn_q": ("self_attn.q_proj", (queries, hidden)),
        "attn_k": ("self_attn.k_proj", (keys, hidden)),
        "attn_v": ("self_attn.v_proj", (keys, hidden)),
        "attn_output": ("self_attn.o_proj", (hidden, queries)),
        "ffn_norm": ("post_attention_layernorm", (hidden,)),
        "ffn_gate": ("mlp.gate_proj", (inner, hidden)),
        "ffn_up": ("mlp.up_proj", (inner, hidden)),
        "ffn_down": ("mlp.down_proj", (hidden, inner)),
    }
    if config["model_type"] == "qwen3":
        modules |= {f"attn_{part}_norm": (f"self_attn.{part}_norm", (head_dim,)) for part in "qk"}
    with_bias = [*ATTENTION_MODULES * config.get("attention_bias", 0), *MLP_MODULES * config.get("mlp_bias", 0)]
    if config["model_type"] == "qwen2":
        with_bias += ATTENTION_MODULES[:3]

    yield EMBEDDING, "model.embed_tokens.weight", (config["vocab_size"], hidden)
    yield "output_norm.weight", "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield OUTPUT_LAYER, "lm_head.weight", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, (key, shape) in modules.items():
            yield f"blk.{layer}.{name}.weight", f"model.layers.{layer}.{key}.weight", shape
            if name in with_bias:
                yield f"blk.{layer}.{name}.bias", f"model.layers.{layer}.{key}.bias", shape[:1]
