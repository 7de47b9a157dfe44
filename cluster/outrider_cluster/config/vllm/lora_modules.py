"""Reads `--lora-modules` in each of its spellings. An error is a ValueError with the rest of a sentence."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from outrider.errors import shorten
from outrider.names import ADAPTER_RULE, is_adapter_name
from outrider_cluster.config.vllm.values import read_json

_KEYS = ("name", "path", "base_model_name")
_FORMS = 'must be NAME=PATH, or JSON such as {"name": "sql", "path": "./sql"}'


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str  # or a hub name
    base_model_name: str | None = None  # what /v1/models shows as its parent


def read_lora_modules(value: Any) -> tuple[LoraModule, ...]:
    modules = tuple(_read_entries(value))
    counts = Counter(module.name.rstrip("/") for module in modules)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"names two adapters {repeated[0]!r}")
    return modules


def _read_entries(value: Any) -> Iterator[LoraModule]:
    if isinstance(value, LoraModule):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _read_entries(item)
    elif isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        yield from _read_entries(read_json(value))
    elif isinstance(value, str):
        # A variable lists several with commas. A training run's folder may have commas and equals signs too.
        is_one = os.path.isdir(value.partition("=")[2])  # noqa: PTH112 (pathlib raises on odd names)
        for item in [value] if is_one else re.split(r",(?=[^,=]*=)", value):
            name, equals, path = item.partition("=")
            if not equals:
                raise ValueError(f"{_FORMS}, not {shorten(item)!r}")
            yield _check(name.strip(), path)
    elif isinstance(value, dict) and value.keys() & _KEYS:
        # vLLM's option for the layout of experts' weights, at its default.
        given = {key: item for key, item in value.items() if (key, item) != ("is_3d_lora_weight", False)}
        if unknown := given.keys() - _KEYS:
            raise ValueError(f"has no key {shorten(min(map(str, unknown)))!r}; its keys are {', '.join(_KEYS)}")
        yield _check(*map(given.get, _KEYS))
    elif isinstance(value, dict):
        yield from (_check(name, path) for name, path in value.items())
    else:
        raise ValueError(_FORMS)


def _check(name: Any, path: Any, base_model_name: Any = None) -> LoraModule:
    if not is_adapter_name(name):
        raise ValueError(f"has the name {name!r:.100}, but a name {ADAPTER_RULE}")
    if not (isinstance(path, str) and path.strip()):
        raise ValueError(f"gives no path for {name!r}")
    if not isinstance(base_model_name, str | None):
        raise ValueError(f"gives {name!r} a base_model_name that is not text")
    return LoraModule(name, path.strip(), base_model_name)
