"""Finds a safetensors checkpoint's quantization settings, and counts its weights. It does not import torch."""

import os
import re
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.gguf.model import is_gguf
from outrider.model_files.json_files import StoredTensor, read_json
from outrider.model_files.layout import QUANTIZATION_FILES, QUANTIZATION_KEYS, read_stated_config
from outrider.model_files.quantization_methods import BITS_NAMES, RULE_READERS
from outrider.model_files.quantization_scheme import Method, Quantization, UnsupportedSettingError

_PACKED_CODES = re.compile(r"(\.qweight|\.weight_packed|_blocks)$")
_NOT_WEIGHTS = re.compile(r"(\.(qzeros|g_idx|weight_(?!packed)\w+)|[._]scales|_proj_scale(_inv)?)$")


def read_quantization(folder: Path, config: Mapping[str, Any]) -> Quantization | None:
    """Refuses by name a method or a variant that cannot be read."""
    if (found := _find_settings(folder, config)) is None:
        return None
    source, settings = found
    try:
        if not isinstance(settings, dict):
            raise ValueError(f"it must be an object, not {settings!r:.100}")
        name = str(settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else "quantized"))
        if name.lower() not in RULE_READERS:
            raise UnsupportedSettingError(f"{name:.100} weights")
        method = Method(name.lower())
        return Quantization(method, RULE_READERS[method](settings))
    except UnsupportedSettingError as error:
        feature = " ".join(str(error).split())
        raise StartupError(f"{folder} uses {feature:.200} ({source}), which is not supported") from error
    except ValueError as error:
        raise StartupError(f"{folder} has a wrong {source}: {' '.join(str(error).split()):.300}") from error


def name_quantization(model: Path) -> str | None:
    """Returns a checkpoint's `quant_method`, or "gguf"."""
    if is_gguf(model):
        return "gguf"
    quantization = read_quantization(model, read_stated_config(model))
    return quantization.method if quantization else None


def count_parameters(folder: Path, tensors: Iterable[StoredTensor]) -> int:
    """Counts a quantized matrix as its weights, however they are packed, and leaves out its scales."""
    quantization, total = read_quantization(folder, read_stated_config(folder)), 0
    for tensor in tensors:
        module, is_packed = _PACKED_CODES.subn("", tensor.name)
        if quantization and is_packed and (scheme := quantization.find_scheme(module)):
            total += 8 * (tensor.end - tensor.start) // scheme.bits
        elif not (quantization and _NOT_WEIGHTS.search(tensor.name)):
            total += prod(tensor.shape)
    return total


def _find_settings(folder: Path, config: Mapping[str, Any]) -> tuple[str, object] | None:
    """Returns them with the name of their key or file."""
    if key := next((key for key in QUANTIZATION_KEYS if config.get(key)), None):
        return key, config[key]
    if isinstance(nested := config.get("text_config"), dict) and nested.get(QUANTIZATION_KEYS[0]):
        return f"text_config.{QUANTIZATION_KEYS[0]}", nested[QUANTIZATION_KEYS[0]]
    for name in QUANTIZATION_FILES:
        settings = read_json(folder / name) if os.path.lexists(folder / name) else {}
        if settings.keys() & BITS_NAMES:  # other tools give these names to other settings
            return name, {"quant_method": Method.AWQ if "w_bit" in settings else Method.GPTQ, **settings}
    return None
