"""The keys and values of a GGUF file, each checked as it is read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from outrider.errors import StartupError

_T = TypeVar("_T", int, float, bool, str)
_KINDS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
LENGTH_BYTES = 8  # before each string


@dataclass(frozen=True)
class Strings:
    """A list of strings, still encoded. Most processes never look at a vocabulary."""

    data: bytes
    starts: Sequence[int]  # of each string's length, and then the end of the data

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __iter__(self) -> Iterator[str]:
        return (self.data[start + LENGTH_BYTES : end].decode() for start, end in pairwise(self.starts))

    def __getitem__(self, index: int) -> str:
        return self.data[self.starts[index] + LENGTH_BYTES : self.starts[index + 1]].decode(errors="replace")


@dataclass(frozen=True)
class Metadata:
    path: Path
    values: Mapping[str, Any]  # numbers, strings, Strings and NumPy arrays

    def find(self, key: str, kind: type[_T]) -> _T | None:
        if (value := self.values.get(key)) is None:
            return None
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            shown = f"{value!r:.60}" if isinstance(value, int | float | str) else "a list"
            raise self.invalid(key, f"must be {_KINDS[kind]}, not {shown}")
        return value

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        """Without a default, the key is required."""
        if (value := self.find(key, kind)) is not None:
            return value
        if default is None:
            raise self.invalid(key, "is missing")
        return default

    def positive(self, key: str, kind: type[_T], default: _T | None = None, limit: float = 1 << 31) -> _T:
        value = self.get(key, kind, default)
        if not 0 < float(value) <= limit:
            raise self.invalid(key, f"must be above 0 and at most {limit}, not {value}")
        return value

    def strings(self, key: str) -> Strings:
        if not isinstance(value := self.values.get(key), Strings):
            raise self.invalid(key, "is missing" if value is None else "must be a list of strings")
        return value

    def numbers(self, key: str, length: int) -> list[Any]:
        if getattr(value := self.values.get(key), "shape", None) != (length,):
            raise self.invalid(key, "is missing" if value is None else f"must be a list of {length} numbers")
        return list(self.values[key].tolist())

    def invalid(self, key: str, cause: str) -> StartupError:
        return StartupError(f"{self.path}: {key} {cause}")

    def unsupported(self, feature: str) -> StartupError:
        return StartupError(f"{self.path} uses {feature:.200}, which is not supported")
