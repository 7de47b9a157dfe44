"""Ollama's own converter spells some things differently from llama.cpp's, and leaves some out. This translates them."""

import re
from collections.abc import Mapping
from typing import Any

from outrider.model_files.gguf.metadata import Metadata, Strings
from outrider.model_files.gguf.tensors import EMBEDDING
from outrider.model_files.gguf.vocabulary import MODEL, PRE, SCORES, TOKENS, TYPES
from outrider.model_files.json_files import StoredTensor

_ARCHITECTURE = "general.architecture"
_MULTIMODAL = ("gemma3", "gemma4", "mistral3", "qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe")
# The encoders, which it keeps in the model's file, and the MTP layer, which it stores in a form of its own.
_UNUSED_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}
_TENSORS = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_GPT_OSS_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "mistral3": "tekken"}  # for files that name none
_GEMMA3_SIGNS = ("gemma3.mm.tokens_per_image", "gemma3.rope.global.freq_base", "tokenizer.ggml.add_padding_token")
_BLOCK = re.compile(r"blk\.\d+\.|")


def translate(metadata: Metadata, tensors: Mapping[str, StoredTensor]) -> tuple[Metadata, dict[str, StoredTensor]]:
    """A file from llama.cpp's converter comes back as it is."""
    name, renamed = metadata.find(_ARCHITECTURE, str), _TENSORS
    values = {_KEYS.get(key, key): value for key, value in metadata.values.items()}
    if name == "gptoss":
        name, renamed = "gpt-oss", _GPT_OSS_TENSORS
        values = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in values.items()}
        values = {"gpt-oss.rope.scaling.type": "yarn"} | values | {_ARCHITECTURE: name}
    elif name == "gemma3" and not metadata.values.keys().isdisjoint(_GEMMA3_SIGNS):
        values = _complete_gemma3(Metadata(metadata.path, values), tensors)
    elif name == "gemma4" and metadata.find(PRE, str) == "gemma4":
        values[MODEL] = "gemma4"
    elif name == "mistral3" and metadata.find(key := "mistral3.rope.scaling.type", str) in ("", "default"):
        values[key] = "none"
    if name in _PRE_TOKENIZERS and metadata.get(PRE, str, "default") in ("", "default"):
        values[PRE] = _PRE_TOKENIZERS[name]
    kept = {}
    for key, tensor in tensors.items():
        if not (name in _MULTIMODAL and key.startswith(_UNUSED_TENSORS)):
            own = _BLOCK.sub("", key, count=1)
            translated = key.removesuffix(own) + renamed.get(own, own)
            kept[key if translated in tensors else translated] = tensor
    return Metadata(metadata.path, values), kept


def _complete_gemma3(metadata: Metadata, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    values: dict[str, Any] = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.freq_base": 1e6}
    if metadata.get("gemma3.context_length", int) >= 131072:  # every size but the two smallest
        values |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    values |= metadata.values
    if 0 < metadata.get("gemma3.attention.sliding_window", int, 0) < values["gemma3.context_length"]:
        values.pop("gemma3.final_logit_softcapping", None)  # Gemma 2's, which Google's Gemma 3 does not have
    pieces = metadata.strings(TOKENS)
    if EMBEDDING in tensors and (count := tensors[EMBEDDING].shape[0]) < len(pieces):  # the rest stand for images
        values[TOKENS] = Strings(pieces.data[: pieces.starts[count]], pieces.starts[: count + 1])
        values |= {key: values[key][:count] for key in (SCORES, TYPES) if hasattr(values.get(key), "shape")}
    return values
