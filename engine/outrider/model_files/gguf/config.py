"""A GGUF file's metadata as transformers' config.json."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from outrider.errors import StartupError
from outrider.model_files.gguf.metadata import Metadata
from outrider.model_files.gguf.tensors import ATTENTION_MODULES, EMBEDDING, MLP_MODULES, OUTPUT_LAYER, ROPE_FACTORS
from outrider.model_files.json_files import StoredTensor


class Architecture(NamedTuple):
    model_class: str
    interleaves_rope: bool  # whether the two dimensions that RoPE turns together are neighbouring rows of q and k
    biases: tuple[str, ...]  # the fields of its config that switch biases on


_BIASES = {"attention_bias": ATTENTION_MODULES, "mlp_bias": MLP_MODULES}
# By general.architecture, which is also the model_type. Mistral's files say "llama".
ARCHITECTURES = {
    "granite": Architecture("GraniteForCausalLM", True, tuple(_BIASES)),
    "llama": Architecture("LlamaForCausalLM", True, tuple(_BIASES)),
    "qwen2": Architecture("Qwen2ForCausalLM", False, ()),
    "qwen3": Architecture("Qwen3ForCausalLM", False, ("attention_bias",)),
    "smollm3": Architecture("SmolLM3ForCausalLM", True, tuple(_BIASES)),
}
# Keys that change the maths, each with the value at which it changes nothing.
_NEUTRAL_VALUES = {
    **dict.fromkeys(("expert_count", "pooling_type", "attention.clamp_kqv", "attention.max_alibi_bias"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window"), 0),
    **dict.fromkeys(("rope.scaling.yarn_log_multiplier", "rope.scaling.alpha"), 0),
    **dict.fromkeys(("attention.causal", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), 1),
}
# yarn_attn_factor is left out, as in llama.cpp. It may hold a config's attn_factor, which transformers ignores too.
_YARN_OPTIONS: dict[str, tuple[str, Any]] = {
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
    "truncate": ("yarn_truncate", bool),
}
_MAX_LAYERS = 4096


def find_architecture(metadata: Metadata) -> str:
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise StartupError(f"{metadata.path} holds no whole model: its general.type is {kind!r:.100}")
    if (name := metadata.get("general.architecture", str)) not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"{metadata.path} has the architecture {name!r:.100}; supported are {supported}")
    return name


def build_config(metadata: Metadata, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """`tensors` go by their GGUF names. The special tokens and the dtype are left to the caller."""
    name = find_architecture(metadata)
    if EMBEDDING not in tensors:
        raise StartupError(f"{metadata.path} has no tensor {EMBEDDING}")
    hidden_size = metadata.positive(f"{name}.embedding_length", int)
    num_layers = metadata.positive(f"{name}.block_count", int, limit=_MAX_LAYERS)
    num_heads = metadata.for_every_layer(f"{name}.attention.head_count", num_layers)
    config: dict[str, Any] = {
        "architectures": [ARCHITECTURES[name].model_class],
        "model_type": name,
        "vocab_size": tensors[EMBEDDING].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": metadata.for_every_layer(f"{name}.feed_forward_length", num_layers),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": metadata.for_every_layer(f"{name}.attention.head_count_kv", num_layers, num_heads),
        "head_dim": metadata.positive(f"{name}.attention.key_length", int, hidden_size // num_heads),
        "max_position_embeddings": metadata.positive(f"{name}.context_length", int),
        "rms_norm_eps": metadata.positive(f"{name}.attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": OUTPUT_LAYER not in tensors,
    }
    biased = {key.split(".")[-2] for key in tensors if key.endswith(".bias")}
    config |= {field: not biased.isdisjoint(_BIASES[field]) for field in ARCHITECTURES[name].biases}
    neutral = _NEUTRAL_VALUES | dict.fromkeys(("attention.value_length", "rope.dimension_count"), config["head_dim"])
    if name == "llama" and not biased and metadata.get("llama.attention.sliding_window", int, 0):
        window = metadata.positive("llama.attention.sliding_window", int)
        config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": window}
        del neutral["attention.sliding_window"]
    elif name == "granite":
        config |= _read_multipliers(metadata, config["head_dim"])
        neutral["rope.scaling.finetuned"] = True  # which switches RoPE on in this architecture
    elif name == "smollm3":
        config["no_rope_layers"] = _read_rope_layers(metadata, num_layers)
    for key, value in neutral.items():
        if not isinstance(stated := metadata.values.get(f"{name}.{key}", value), int | float) or stated != value:
            raise metadata.unsupported(f"{name}.{key}" + (f" = {stated}" if isinstance(stated, int | float) else ""))
    return config | {"rope_parameters": _read_rope(metadata, name, config, tensors.get(ROPE_FACTORS))}


def _read_multipliers(metadata: Metadata, head_dim: int) -> dict[str, float]:
    return {
        "attention_multiplier": metadata.positive("granite.attention.scale", float, head_dim**-0.5),
        "embedding_multiplier": metadata.positive("granite.embedding_scale", float, 1.0),
        "residual_multiplier": metadata.positive("granite.residual_scale", float, 1.0),
        "logits_scaling": metadata.positive("granite.logit_scale", float, 1.0),
    }


def _read_rope_layers(metadata: Metadata, num_layers: int) -> list[int]:
    """1 for each layer that has RoPE. In a file that does not say, every fourth has none."""
    if (key := "smollm3.attention.rope_pattern") in metadata.values:
        return [int(bool(value)) for value in metadata.numbers(key, num_layers)]
    return [int(layer % 4 != 3) for layer in range(num_layers)]


def _read_rope(
    metadata: Metadata, name: str, config: Mapping[str, Any], factors: StoredTensor | None
) -> dict[str, Any]:
    scaling, context = f"{name}.rope.scaling", config["max_position_embeddings"]
    rope: dict[str, Any] = {"rope_theta": metadata.positive(f"{name}.rope.freq_base", float, 10000.0, limit=1e29)}
    kind = metadata.get(f"{scaling}.type", str, "linear")
    key = f"{scaling}.factor" if f"{scaling}.factor" in metadata.values else f"{name}.rope.scale_linear"
    factor = metadata.positive(key, float) if metadata.find(key, float) else 1.0  # 0 also means none
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    if kind not in ("none", "linear", "yarn") or (factors and is_scaled):
        raise metadata.unsupported(f"the RoPE scaling {kind!r}" + (f" together with {ROPE_FACTORS}" if factors else ""))
    if factors:
        # Llama 3's scaling is stored as a divisor for each frequency. LongRoPE is transformers' form for such a list.
        divisors = _read_divisors(factors, config["head_dim"] // 2)
        rope |= {"short_factor": divisors, "long_factor": divisors, "factor": 1.0, "attention_factor": 1.0}
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": context}
    if kind == "yarn":
        options = {field: metadata.find(f"{scaling}.{key}", kind) for field, (key, kind) in _YARN_OPTIONS.items()}
        rope |= {field: value for field, value in options.items() if value is not None}
        rope["original_max_position_embeddings"] = metadata.positive(f"{scaling}.original_context_length", int, context)
    return rope | ({"rope_type": kind, "factor": factor} if is_scaled else {"rope_type": "default"})


def _read_divisors(tensor: StoredTensor, count: int) -> list[float]:
    if (tensor.dtype, tensor.shape) == ("F32", (count,)) and count <= 1 << 15:
        with tensor.path.open("rb") as file:
            file.seek(tensor.start)
            divisors = list(struct.unpack(f"<{count}f", file.read(4 * count)))
        if all(0 < divisor < 1e30 for divisor in divisors):
            return divisors
    raise StartupError(f"{tensor.path}: {tensor.name} must hold {count} positive numbers in F32")
