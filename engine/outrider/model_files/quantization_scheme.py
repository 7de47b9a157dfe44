"""What a checkpoint's quantization settings say about each of its matrices. It does not import torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_KIND_NAMES = {int: "an integer", bool: "true or false", str: "a string", list: "a list", dict: "an object"}


class Method(StrEnum):
    """By `quant_method`."""

    AWQ = "awq"
    GPTQ = "gptq"
    COMPRESSED_TENSORS = "compressed-tensors"
    FP8 = "fp8"
    MXFP4 = "mxfp4"


@dataclass(frozen=True)
class Scheme:
    """A block of `block_rows` output features by `group_size` input features shares a scale. None means all."""

    bits: int
    group_size: int | None = None
    block_rows: int | None = 1
    is_float: bool = False
    is_symmetric: bool = True
    stores_zero_minus_one: bool = False  # as GPTQ's first version does
    needs_group_index: bool = False  # its groups are not runs of neighbouring input features


Rule = tuple[re.Pattern[str], Scheme | None]  # None keeps the modules that match in floats
EVERY_MODULE = re.compile("")
# transformers saves some multimodal models under older names than those of its modules, which the settings use.
_SAVED_PREFIXES = {"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head"}


@dataclass(frozen=True)
class Quantization:
    method: Method
    rules: Sequence[Rule]  # the first that matches the start of a module's name counts

    def find_scheme(self, module: str) -> Scheme | None:
        names = [module]
        names += (
            own + module.removeprefix(saved) for saved, own in _SAVED_PREFIXES.items() if module.startswith(saved)
        )
        return next((scheme for pattern, scheme in self.rules if any(map(pattern.match, names))), None)


class UnsupportedSettingError(Exception):
    """Its message names a valid feature that no reader has. A setting that is not valid raises ValueError."""


def get_setting(
    settings: Mapping[str, Any], names: str | tuple[str, ...], kind: type[_Value], default: _Value | None = None
) -> _Value:
    """`names` are one setting's spellings. Without a default, it must be there."""
    names = (names,) if isinstance(names, str) else names
    name = next((name for name in names if settings.get(name) is not None), names[0])
    value = default if settings.get(name) is None else settings[name]
    if type(value) is not kind:
        raise ValueError(f"{name} must be {_KIND_NAMES[kind]}, not {value!r:.100}")
    return value


def get_group_size(settings: Mapping[str, Any], default: int | None = None) -> int | None:
    size = get_setting(settings, ("group_size", "q_group_size"), int, default)
    if size < 1 and size != -1:
        raise ValueError(f"group_size must be positive or -1, not {size!r:.100}")
    return None if size == -1 else size


def to_block(name: str, value: object) -> tuple[int, int]:
    if not (isinstance(value, list) and len(value) == 2 and all(type(size) is int and size > 0 for size in value)):
        raise ValueError(f"{name} must be two positive integers, not {value!r:.100}")
    return value[0], value[1]


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.100} is not a regular expression: {error}") from error
