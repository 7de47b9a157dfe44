"""A model in one GGUF file, or in several parts. Nothing derived from it is stored, so nothing can go stale."""

import json
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.gguf import ollama
from outrider.model_files.gguf.config import ARCHITECTURES, build_config, find_architecture
from outrider.model_files.gguf.keys import Keys
from outrider.model_files.gguf.metadata import Metadata
from outrider.model_files.gguf.names import list_parts
from outrider.model_files.gguf.tensors import EMBEDDING, list_tensors
from outrider.model_files.gguf.views import TensorView, locate_tensors
from outrider.model_files.gguf.vocabulary import Vocabulary
from outrider.model_files.json_files import StoredTensor, check_file

DENSE_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_MAGIC = b"GGUF"
_SAMPLING_KEYS: dict[str, tuple[str, Any]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}
Stamp = tuple[int, ...]  # differs once a file is replaced or written to


class GgufModel:
    """Creating one reads only headers, and refuses whatever in them does not fit."""

    def __init__(self, stamps: dict[Path, Stamp]) -> None:
        self.parts = list(stamps)
        self.stamps = stamps
        self.metadata, self.stored = ollama.translate(*_read_parts(self.parts))  # the tensors go by their GGUF names
        architecture = ARCHITECTURES[name := find_architecture(self.metadata)]
        config = build_config(keys := Keys(self.metadata, name, self.stored), architecture)
        self.weights = {name: tensor for name, tensor in self.stored.items() if name not in keys.read_tensors}
        listed = list_tensors(config, interleaves_rope=architecture.interleaves_rope)
        self._locations = locate_tensors(self.parts[0], listed, self.weights)
        self.vocabulary = Vocabulary(self.metadata, config["vocab_size"])
        is_quantized = any(tensor.dtype not in DENSE_TYPES for tensor in self.weights.values())
        self.dtype = "BF16" if is_quantized else self.stored[EMBEDDING].dtype  # as safetensors names it
        if self.dtype == "F16" and name.startswith("gemma"):  # whose activations overflow in float16
            self.dtype = "BF16"
        tokens = {"bos_token_id": self.vocabulary.ids["bos"], "eos_token_id": self.vocabulary.end_tokens or None}
        self.config: dict[str, Any] = config | tokens | {"pad_token_id": None, "dtype": DENSE_TYPES[self.dtype]}
        sampling = {
            name: self.metadata.find(f"general.sampling.{key}", kind) for name, (key, kind) in _SAMPLING_KEYS.items()
        }
        self.generation_config = tokens | {name: value for name, value in sampling.items() if value is not None}

    @cached_property
    def tensors(self) -> dict[str, TensorView]:
        """By transformers' names. Each expert has its own, and only a process that reads weights needs them."""
        return dict(view for location in self._locations for view in location.list_views())

    def build_companions(self) -> dict[str, bytes]:
        """The files that transformers needs beside a config and weights, by name."""
        sampled = {"do_sample": True} if self.generation_config.keys() & _SAMPLING_KEYS else {}  # or it would warn
        contents = {
            "generation_config.json": self.generation_config | sampled,
            "tokenizer.json": self.vocabulary.build_tokenizer(),
            "tokenizer_config.json": self.vocabulary.build_settings(),
        }
        return {name: json.dumps(content, ensure_ascii=False).encode() for name, content in contents.items()}


def is_gguf(model: Path) -> bool:
    """For a path from `fetch_model`, which is either a folder or the first part of a GGUF model."""
    return model.is_file()


def open_gguf(path: Path) -> GgufModel:
    """`path` is any of the model's parts. A process parses a model once, unless its files change."""
    _check_magic(path)
    if path.is_symlink() and len(list_parts(path.name)) == 1 and len(list_parts(path.resolve().name)) > 1:
        path = path.resolve()
    parts = [path.with_name(name) for name in list_parts(path.name)]
    for part in parts:
        if not os.path.lexists(part):
            raise StartupError(f"{path} is one of {len(parts)} parts, and {part.name} is missing")
        _check_magic(part)
    return _open_unchanged(tuple((part, stamp_file(part.stat())) for part in parts))


def stamp_file(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(maxsize=4)
def _open_unchanged(stamps: tuple[tuple[Path, Stamp], ...]) -> GgufModel:
    return GgufModel(dict(stamps))


def _check_magic(path: Path) -> None:
    check_file(path)
    with path.open("rb") as file:
        start = file.read(16)
    if start.lower().startswith((b"<!doctype", b"<html")):
        raise StartupError(f"{path} is a web page that was saved in the file's place; download it again")
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise StartupError(f"{path} is a file; a model is a folder with safetensors weights, or a file in GGUF format")


def _read_parts(parts: Sequence[Path]) -> tuple[Metadata, dict[str, StoredTensor]]:
    try:
        from outrider.model_files.gguf.header import read_header
    except ImportError as error:
        raise StartupError(f"reading {parts[0]} needs the gguf package; run `pip install gguf`") from error

    headers = [read_header(part) for part in parts]
    tensors: dict[str, StoredTensor] = {}
    for index, (metadata, stored) in enumerate(headers):
        number, count = metadata.get("split.no", int, 0), metadata.get("split.count", int, 1) or 1
        if (number, count) != (index, len(parts)):
            ending = f"-{number + 1:05}-of-{count:05}.gguf" if count > 1 else ".gguf, with no part's number"
            raise StartupError(f"{metadata.path} is part {number + 1} of {count}, so its name must end in {ending}")
        for tensor in stored:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise StartupError(f"{metadata.path} repeats the tensor {tensor.name!r:.100}")
    return headers[0][0], tensors
