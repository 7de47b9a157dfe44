"""Which of a folder's files make up its model, by transformers' rules. It imports neither torch nor transformers.

A function that takes a `model` also takes a GGUF file.
"""

import codecs
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path, PurePath
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.gguf.model import is_gguf, open_gguf
from outrider.model_files.json_files import (
    MAX_SETTINGS_BYTES,
    MAX_VOCABULARY_BYTES,
    StoredTensor,
    check_file,
    list_tensors,
    read_json,
    read_text,
)

CONFIG, SINGLE_FILE, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG, ADAPTER_CONFIG = "tokenizer.json", "tokenizer_config.json", "adapter_config.json"
_WEIGHTS_KEY = "transformers_weights"
QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # the second is early compressed-tensors'
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")  # early AutoGPTQ and AutoAWQ wrote only these

# The following are patterns, which mean the same to the hub's client and to Path.glob.
CONFIG_FILES = (CONFIG, "config.*.json")
_SETTINGS = ("generation_config.json", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_TOKENIZERS = (TOKENIZER, "tokenizer.*.json")
ESSENTIAL_FILES = (CONFIG, *_SETTINGS, "chat_template.jinja", *_TOKENIZERS)
ALWAYS_READ = (*CONFIG_FILES, *_SETTINGS, *_TEMPLATES, *_TOKENIZERS)
# transformers builds a tokenizer from these only where there is no tokenizer.json.
USUAL_VOCABULARIES = ("vocab.json", "merges.txt", "tokenizer.model")
RARE_VOCABULARIES = ("tekken.json", "tiktoken.model")
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")  # either may hold a multimodal model's template
USUAL_FILES = (*ALWAYS_READ, *USUAL_VOCABULARIES, *PROCESSOR_FILES)
# transformers reads one of these only if that key of that file lists it.
_VERSIONED = {
    "config.*.json": (CONFIG, "configuration_files"),
    "tokenizer.*.json": (TOKENIZER_CONFIG, "fast_tokenizer_files"),
}
AUTOGPTQ_FILE = "gptq_model-*bit-*g.safetensors"
# Quantizers copy the MTP layer, which transformers does not save, into one of these.
_MTP_FILES = ("model_mtp.safetensors", "mtp.safetensors", "model_extra_tensors.safetensors")
_RANK_FILES = "shard-{0}-model-{0}-of-{0}.safetensors".format("[0-9]" * 5)


def read_stated_config(model: Path) -> dict[str, Any]:
    """The content of config.json, before transformers fills in its defaults."""
    return copy.deepcopy(open_gguf(model).config) if is_gguf(model) else read_json(model / CONFIG)


def named_weights(folder: Path) -> Path | None:
    """Returns the path of the weights or their index, if the config names one."""
    if (name := read_json(folder / CONFIG).get(_WEIGHTS_KEY)) is None:
        return None
    if not isinstance(name, str) or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise StartupError(
            f"{folder / CONFIG}: {_WEIGHTS_KEY} must name a safetensors file or index, not {name!r:.100}"
        )
    return _inside(folder, name, folder / CONFIG)


def without_file_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config for a new folder, which has only config.json and model.safetensors."""
    return {key: value for key, value in config.items() if key not in (_WEIGHTS_KEY, "configuration_files")}


def shard_index(folder: Path) -> Path | None:
    """Returns the index that the weights are found through, if any. One beside model.safetensors is not read."""
    entry = _find_entry(folder)
    return entry if entry.suffix == ".json" else None


def name_mtp_files(folder: Path) -> tuple[str, ...]:
    """Returns the files that may hold the model's MTP layer, if no index lists its weights."""
    has_design = str(read_json(folder / CONFIG).get("model_type")).startswith("qwen3_5")
    return _MTP_FILES if has_design and not shard_index(folder) else ()


def weight_files(model: Path) -> list[Path]:
    """Returns the files that should hold the weights. They need not exist."""
    if is_gguf(model):
        return list(open_gguf(model).parts)
    if (index := shard_index(model)) is None:
        entry = _find_entry(model)
        files = [entry] if os.path.lexists(entry) else sorted(model.glob(_RANK_FILES)) or [entry]
        return [*files, *_glob(model, name_mtp_files(model))]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{index} has no weight_map")
    return [_inside(model, name, index) for name in sorted(set(map(str, weight_map.values())))]


def find_tensors(model: Path) -> dict[str, list[StoredTensor]]:
    """Returns each tensor's pieces: several only in a distributed checkpoint. Of two copies, the later file's wins."""
    if is_gguf(model):
        return {name: [tensor] for name, tensor in open_gguf(model).tensors.items()}
    found: dict[str, dict[tuple[int, ...] | None, StoredTensor]] = {}
    for path in weight_files(model):
        for tensor in list_tensors(path):
            found.setdefault(tensor.name, {})[tensor.corner] = tensor
    return {name: list(pieces.values()) for name, pieces in found.items()}


def choose_dtype(model: Path, tensors: Mapping[str, Sequence[StoredTensor]]) -> str:
    """Returns the type to run a model in, as safetensors names it: its embedding's.

    A config's float32 counts only if a matrix is stored so. Widening 16-bit weights would double them for nothing.
    """
    if is_gguf(model):
        return open_gguf(model).dtype
    config = read_json(model / CONFIG)
    matrices = {name: pieces[0].dtype for name, pieces in tensors.items() if len(pieces[0].shape) == 2}
    has_float32 = any(dtype == "F32" and "scale" not in name for name, dtype in matrices.items())
    if (config.get("dtype") or config.get("torch_dtype")) == "float32" and has_float32:
        return "F32"
    # With tied weights, the output layer may be stored in the embedding's place.
    endings = ("embed_tokens.weight", "lm_head.weight")
    stored = next((dtype for ending in endings for name, dtype in matrices.items() if name.endswith(ending)), None)
    if stored not in ("BF16", "F16", "F32", "F64"):  # the embedding is quantized
        stored = next((each[0].dtype for name, each in tensors.items() if name.endswith("model.norm.weight")), stored)
    if stored is None and matrices:  # a model without a family has other names
        stored = matrices[max(matrices, key=lambda name: prod(tensors[name][0].shape))]
    return stored if stored in ("BF16", "F16") else "F32"


def companion_files(folder: Path) -> list[Path]:
    """Returns the files that a model needs beside its weights and their index."""
    patterns = USUAL_FILES if (folder / TOKENIZER).is_file() else (*USUAL_FILES, *RARE_VOCABULARIES)
    names = [pattern for pattern in patterns if pattern not in _VERSIONED]
    return [file for file in sorted({*_glob(folder, names), *_versioned_files(folder)}) if file.is_file()]


def check_weights(folder: Path, name: str) -> None:
    index = shard_index(folder)
    for file in weight_files(folder):
        if not os.path.lexists(file):
            refuse_adapter(folder, name)
            reason = f", which {index.name} lists" if index else ": only safetensors weights are loaded"
            raise StartupError(f"{name} has no {file.relative_to(folder)}{reason}")
        check_file(file)


def check_companions(folder: Path, *, thoroughly: bool = False) -> None:
    """Raises an error that names a damaged file, as transformers does not. `thoroughly` is for once it has failed."""
    vocabularies = (
        _TOKENIZERS if (folder / TOKENIZER).exists() else (*_TOKENIZERS, *USUAL_VOCABULARIES, *RARE_VOCABULARIES)
    )
    limits = dict.fromkeys(_glob(folder, (*CONFIG_FILES, *_SETTINGS, *_TEMPLATES)), MAX_SETTINGS_BYTES)
    for file, limit in (limits | dict.fromkeys(_glob(folder, vocabularies), MAX_VOCABULARY_BYTES)).items():
        if file.suffix == ".json" and (thoroughly or file.name == TOKENIZER_CONFIG):
            read_json(file, limit)
        elif file.suffix == ".jinja" or (thoroughly and file.suffix == ".txt"):
            read_text(file, limit)
        else:
            check_file(file, limit)
        if thoroughly and file.name != "generation_config.json" and file.suffix == ".json" and _has_bom(file):
            raise StartupError(f"{file} starts with a byte-order mark, which transformers cannot read; remove it")


def refuse_adapter(folder: Path, name: str) -> None:
    """Raises if a folder that lacks a part of a model turns out to hold a PEFT adapter."""
    if (folder / ADAPTER_CONFIG).is_file():
        raise StartupError(f"{name} holds a PEFT adapter and no whole model: serve its base with --lora-modules")


def find_leftovers(folder: Path) -> list[Path]:
    """Returns the signs of other weights than those that are loaded: an index, a rank's file or an adapter."""
    loaded = {shard_index(folder), *weight_files(folder)}
    return [file for file in _glob(folder, (SHARD_INDEX, _RANK_FILES, ADAPTER_CONFIG)) if file not in loaded]


def _versioned_files(folder: Path) -> Iterator[Path]:
    for pattern, (lister, key) in _VERSIONED.items():
        listed = read_json(folder / lister).get(key) if (folder / lister).is_file() else None
        yield from (file for file in folder.glob(pattern) if isinstance(listed, list) and file.name in listed)


def _find_entry(folder: Path) -> Path:
    if named := named_weights(folder):
        return named
    if not (folder / SINGLE_FILE).is_file() and os.path.lexists(folder / SHARD_INDEX):
        return folder / SHARD_INDEX
    others = [] if os.path.lexists(folder / SINGLE_FILE) else list(folder.glob(AUTOGPTQ_FILE))
    return others[0] if len(others) == 1 else folder / SINGLE_FILE


def _inside(folder: Path, name: str, source: Path) -> Path:
    path = PurePath(os.path.normpath(name))
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise StartupError(f"{source} names {name!r:.100}, which is not a file in the model's folder")
    return folder / path


def _glob(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """Includes broken links, which Path.glob leaves out for a plain name."""
    files = (file for pattern in patterns for file in (folder / pattern, *folder.glob(pattern)))
    return sorted(set(filter(os.path.lexists, files)))


def _has_bom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
