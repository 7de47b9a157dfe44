"""A GGUF file's metadata as transformers' config.json."""

from collections.abc import Callable
from typing import Any, NamedTuple

from outrider.errors import StartupError
from outrider.model_files.gguf import families, gemma
from outrider.model_files.gguf.families import KV_HEADS, MLP_SIZE, Config
from outrider.model_files.gguf.keys import Keys
from outrider.model_files.gguf.metadata import Metadata
from outrider.model_files.gguf.rope import read_rope
from outrider.model_files.gguf.tensors import ATTENTION_MODULES, EMBEDDING, MLP_MODULES, OUTPUT_LAYER


class Architecture(NamedTuple):
    model_type: str
    model_class: str  # without "ForCausalLM"
    read: Callable[[Keys, Config], Config] = lambda keys, config: {}
    biases: tuple[str, ...] = ()  # the fields of its config that switch biases on
    interleaves_rope: bool = (
        False  # whether the two dimensions that RoPE turns together are neighbouring rows of q and k
    )


_BIASES = {"attention_bias": (*ATTENTION_MODULES, "attn_qkv"), "mlp_bias": MLP_MODULES}
_BOTH, _ATTENTION = tuple(_BIASES), ("attention_bias",)
_QWEN3 = Architecture("qwen3", "Qwen3", biases=_ATTENTION)
_QWEN3_MOE = Architecture("qwen3_moe", "Qwen3Moe", families.read_qwen3_moe, _ATTENTION)
# By general.architecture. For text, Qwen3-VL is Qwen3.
ARCHITECTURES = {
    "gemma2": Architecture("gemma2", "Gemma2", gemma.read_gemma2),
    "gemma3": Architecture("gemma3_text", "Gemma3", gemma.read_gemma3),
    "gemma4": Architecture("gemma4_text", "Gemma4", gemma.read_gemma4),
    "gpt-oss": Architecture("gpt_oss", "GptOss", families.read_gpt_oss),
    "granite": Architecture("granite", "Granite", families.read_granite, _BOTH, True),
    "granitemoe": Architecture("granitemoe", "GraniteMoe", families.read_granite_moe, _ATTENTION, True),
    "llama": Architecture("llama", "Llama", families.read_llama, _BOTH, True),
    "mistral3": Architecture("ministral3", "Ministral3", families.read_mistral3, (), True),
    "phi3": Architecture("phi3", "Phi3", families.read_phi),
    "qwen2": Architecture("qwen2", "Qwen2"),
    "qwen3": _QWEN3,
    "qwen35": Architecture("qwen3_5_text", "Qwen3_5", families.read_qwen35),
    "qwen35moe": Architecture("qwen3_5_moe_text", "Qwen3_5Moe", families.read_qwen35_moe),
    "qwen3moe": _QWEN3_MOE,
    "qwen3vl": _QWEN3,
    "qwen3vlmoe": _QWEN3_MOE,
    "smollm3": Architecture("smollm3", "SmolLM3", families.read_smollm3, _BOTH, True),
}
_MAX_LAYERS = 4096
_WITH_OWN_KV_HEADS = ("gemma4_text", "qwen3_5_text", "qwen3_5_moe_text")  # which differ between their layers
_WITHOUT_MLP = ("gpt_oss", "qwen3_moe", "qwen3_5_moe_text")


def find_architecture(metadata: Metadata) -> str:
    kind = metadata.get("general.type", str, "model")
    if kind == "mmproj" or metadata.find("general.architecture", str) == "clip":
        raise StartupError(
            f"{metadata.path} is an mmproj file, which encodes images or audio; give the model's own file"
        )
    if kind != "model":
        raise StartupError(f"{metadata.path} holds no whole model: its general.type is {kind!r:.100}")
    if (name := metadata.get("general.architecture", str)) not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"{metadata.path} has the architecture {name!r:.100}; supported are {supported}")
    return name


def build_config(keys: Keys, architecture: Architecture) -> dict[str, Any]:
    """The special tokens and the dtype are left to the caller."""
    if EMBEDDING not in keys.tensors:
        raise StartupError(f"{keys.metadata.path} has no tensor {EMBEDDING}")
    kind, hidden_size = architecture.model_type, keys.positive("embedding_length", int)
    num_layers = keys.positive("block_count", int, limit=_MAX_LAYERS)
    num_heads = keys.size("attention.head_count", num_layers)
    config: dict[str, Any] = {
        "architectures": [f"{architecture.model_class}ForCausalLM"],
        "model_type": kind,
        "vocab_size": keys.tensors[EMBEDDING].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "head_dim": keys.positive("attention.key_length", int, hidden_size // num_heads),
        "max_position_embeddings": keys.positive("context_length", int),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": OUTPUT_LAYER not in keys.tensors,
    }
    if kind not in _WITH_OWN_KV_HEADS:
        config["num_key_value_heads"] = keys.size(KV_HEADS, num_layers, num_heads)
    if kind == "gemma4_text":  # which reads its own RoPE and MLP
        keys.expect("rope.scaling.factor", 1)
    else:
        config["rope_parameters"] = read_rope(keys, config)
        if kind not in _WITHOUT_MLP or keys.is_list(MLP_SIZE) or keys.metadata.values.get(keys.name(MLP_SIZE)):
            config["intermediate_size"] = keys.size(MLP_SIZE, num_layers)
    biased = {key.split(".")[-2] for key in keys.tensors if key.endswith(".bias")}
    config |= {field: not biased.isdisjoint(_BIASES[field]) for field in architecture.biases}
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.expect(key, config["head_dim"])
    config |= architecture.read(keys, config)
    keys.refuse_unread()
    return config
