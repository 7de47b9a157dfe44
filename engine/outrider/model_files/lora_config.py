"""A PEFT adapter's adapter_config.json. It does not import torch."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import regex

from outrider.errors import StartupError, shorten
from outrider.model_files.json_files import read_json

_Value = TypeVar("_Value")

_READ = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "peft_type")
_TARGETS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
# These change nothing of a trained adapter's output. A bias that was trained is refused as a tensor.
_INERT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "bias"),
    *("lora_dropout", "fan_in_fan_out", "merge_weights", "megatron_core", "qalora_group_size", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_ANNOTATION = "unsloth_"
# Every other initialisation, such as PiSSA's, also changes the base model's weights.
_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MAX_RANK, _MAX_ALPHA = 4096, 1e9
_MAX_MATCH_S = 2


class LoraConfig:
    """A module goes by the name that it had in training, without PEFT's prefix."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._options = options = read_json(path)
        self._compile = cache(regex.compile)  # a config can have more patterns than the library keeps
        self._refuse_unsupported()
        self._rank = self._check_rank("r", options.get("r", 8))
        self._alpha = self._check_alpha("lora_alpha", options.get("lora_alpha", 8))
        self._ranks = self._read_patterns("rank_pattern", self._check_rank)
        self._alphas = self._read_patterns("alpha_pattern", self._check_alpha)
        self._is_stabilized = options.get("use_rslora") or False
        if not isinstance(self._is_stabilized, bool):
            raise self._invalid("use_rslora", "must be true or false")
        self._targets, self._excluded = self._read_names("target_modules"), self._read_names("exclude_modules")
        layers = options.get("layers_to_transform")
        self._layers = [] if layers is None else layers if isinstance(layers, list) else [layers]
        if not all(type(layer) is int for layer in self._layers):
            raise self._invalid("layers_to_transform", "must be a layer's number, or a list of them")

    def rank(self, module: str) -> int:
        return self._look_up("rank_pattern", self._ranks, module, self._rank)

    def scale(self, module: str) -> float:
        alpha, rank = self._look_up("alpha_pattern", self._alphas, module, self._alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self._is_stabilized else rank)

    def targets(self, module: str, layer: int) -> bool:
        """Whether training would have adapted this module, given that it adapted the same one in another layer."""
        if self._excluded and self._is_named("exclude_modules", self._excluded, module):
            return False
        if self._layers and layer not in self._layers:
            return False
        return self._targets in ([], "all-linear") or self._is_named("target_modules", self._targets, module)

    def _refuse_unsupported(self) -> None:
        options = self._options
        if (kind := options.get("peft_type")) != "LORA":
            raise self._invalid("peft_type", f"is {kind!r:.60}, but only LORA is supported")
        if (start := options.get("init_lora_weights")) not in _INITIALISATIONS:
            advice = "save the adapter with path_initial_model_for_weight_conversion, or merge it"
            raise self._invalid("init_lora_weights", f"is {start!r:.60}, which may change the base model; {advice}")
        for name, value in options.items():
            if value and name not in (*_READ, *_TARGETS, *_INERT) and not name.startswith(_ANNOTATION):
                raise self._invalid(repr(shorten(name))[1:-1], "is not supported; merge the adapter into its base")

    def _check_rank(self, option: str, value: Any) -> int:
        if type(value) is not int or not 0 < value <= _MAX_RANK:
            raise self._invalid(option, f"must be an integer from 1 to {_MAX_RANK}, not {value!r:.60}")
        return value

    def _check_alpha(self, option: str, value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) <= _MAX_ALPHA:
            raise self._invalid(option, f"must be a number of at most {_MAX_ALPHA:g}, not {value!r:.60}")
        return float(value)

    def _read_patterns(self, option: str, check: Callable[[str, Any], _Value]) -> dict[str, _Value]:
        if not isinstance(patterns := self._options.get(option) or {}, dict):
            raise self._invalid(option, "must be an object")
        return {pattern: check(f"a value of {option}", value) for pattern, value in patterns.items()}

    def _read_names(self, option: str) -> str | list[str]:
        names = self._options.get(option) or []
        if not (isinstance(names, str | list) and all(isinstance(name, str) for name in names)):
            raise self._invalid(option, "must be a regular expression, or a list of names")
        return names

    def _look_up(self, option: str, patterns: Mapping[str, _Value], module: str, default: _Value) -> _Value:
        """As in PEFT, the first pattern that matches the name's last parts wins."""
        found = (value for key, value in patterns.items() if self._matches(option, rf"(.*\.)?({key})", module))
        return next(found, default)

    def _is_named(self, option: str, names: str | list[str], module: str) -> bool:
        if isinstance(names, str):
            return self._matches(option, names, module)
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _matches(self, option: str, pattern: str, module: str) -> bool:
        try:
            return self._compile(pattern).fullmatch(module, timeout=_MAX_MATCH_S) is not None
        except (regex.error, RecursionError, TimeoutError) as error:
            raise self._invalid(option, f"has a regular expression that cannot be used: {error!s:.100}") from None

    def _invalid(self, option: str, reason: str) -> StartupError:
        return StartupError(f"{self._path}: {option} {reason}")
