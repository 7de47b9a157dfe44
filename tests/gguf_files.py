"""Writes a checkpoint as llama.cpp's converter would, through the gguf package."""

import json
import math

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Where a block's float16 scales lie, for the types that the package cannot quantize to.
_SCALES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,), "Q2_K": (80, 82), "IQ4_XS": (0,)}
_SCALES["IQ4_NL"] = (0,)
_GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def random_blocks(kind, shape, seed=0, scale=1e-4):
    """Random bytes, without the blocks that would have NaN or infinity."""
    rng, (block_weights, block_bytes) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    count = math.prod(shape) // block_weights
    blocks = rng.integers(256, size=(2 * count + 64, block_bytes), dtype=np.uint8)
    for start in _SCALES.get(kind.name, ()):
        blocks[:, start : start + 2] = (rng.uniform(0.5, 1.5, (len(blocks), 1)) * scale).astype(np.float16).view("B")
    with np.errstate(all="ignore"):
        is_finite = (abs(gguf.dequantize(blocks, kind)) < 1e37).all(1)
    return blocks[is_finite][:count].reshape(*shape[:-1], -1)


def describe(folder):
    """Returns the metadata of a folder with the tiny byte-level vocabulary."""
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    name, rope = config.model_type.replace("mistral", "llama"), config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if name == "granite":
        keys |= {key: float(getattr(config, field)) for key, field in _GRANITE_KEYS.items()}
    if name == "smollm3" and config.no_rope_layer_interval != 4:
        keys["attention.rope_pattern"] = list(map(bool, config.no_rope_layers))
    if config.model_type == "mistral" and config.sliding_window:
        keys["attention.sliding_window"] = config.sliding_window
    end, second_end = config.eos_token_id
    size = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][-1]["id"] + 1
    padding = range(size, config.vocab_size)
    return {
        "general.architecture": name,
        **{f"{name}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(range(size)) + [f"[PAD{token}]" for token in padding],
        "tokenizer.ggml.token_type": [1] * (size - 3) + [3] * 3 + [5] * len(padding),
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": end,
        "tokenizer.ggml.eot_token_id": second_end,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def convert(folder, kinds=("BF16",)):
    """Returns (array, type) by GGUF name. The matrices take the types in turn, and the folder gets their values."""
    config, weights = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers), {}
    matrices = sorted(key for key, weight in weights.items() if weight.ndim == 2)
    for key, weight in weights.items():
        kind = Type[kinds[matrices.index(key) % len(kinds)] if key in matrices else "F32"]
        if kind.name in _SCALES:
            spread = gguf.dequantize(random_blocks(kind, weight.shape), kind).std() / float(weight.float().std())
            stored = random_blocks(kind, weight.shape, matrices.index(key), 1e-4 / spread)  # as large as its own
        else:
            stored = gguf.quantize(weight.float().numpy(), kind)
        weights[key] = torch.tensor(gguf.dequantize(stored, kind))
        if "qwen" not in config.model_type and key.split(".")[-2] in ("q_proj", "k_proj"):
            stored = stored[np.arange(len(stored)).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()]
        tensors[names.get_name(key, (".weight", ".bias"))] = stored, kind
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy(), Type.F32
    if kinds != ("BF16",):
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return tensors


def read(path):
    """Returns what `write` takes."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def quantize(tensors, kinds):
    """Returns the tensors with their matrices in these types by turns, and the same values in F32."""
    quantized, floats = dict(tensors), dict(tensors)
    for index, (name, (stored, kind)) in enumerate(tensors.items()):
        values = gguf.dequantize(stored, kind)
        if kind == Type.BF16 and values.shape[-1] % 32 == 0:
            kind = Type[kinds[index % len(kinds)]]
            quantized[name] = gguf.quantize(values, kind), kind
            floats[name] = gguf.dequantize(*quantized[name]), Type.F32
    return quantized, floats


def write(path, metadata, tensors, **options):
    """A value of ... leaves its key out. Returns the first part's path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = _Writer(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, entry in tensors.items():
        if entry is not ...:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def write_gguf(folder, path, kinds=("BF16",), changes=None, **options):
    return write(path, describe(folder) | (changes or {}), convert(folder, kinds), **options)


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val, vtype, add_vtype, sub_type=None):
        """The package refuses an empty list, and the tiny vocabulary has no merges."""
        if isinstance(val, list) and not val:
            return self._pack("I", vtype) + self._pack("I", gguf.GGUFValueType.STRING) + self._pack("Q", 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)
