"""Workloads: JSONL files that hold one request a line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider_services.bench.errors import BenchError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# Rows taken from a request log carry these, but the run decides them.
_IGNORED_FIELDS = ("model", "stream", "stream_options", "cache_salt", "cache_prompt", "store")


@dataclass(frozen=True)
class Row:
    line: int
    category: str | None
    fields: dict[str, Any]

    @property
    def is_chat(self) -> bool:
        return "messages" in self.fields


def read_workload(path: Path | None, skip: int = 0, limit: int | None = None) -> list[Row]:
    name = path or "the built-in workload"
    rows = []
    # Not splitlines(): JSON strings may hold U+2028 and its kin unescaped.
    for number, line in enumerate(_lines(_read_text(path or BUILT_IN)), start=1):
        # Files that were joined with cat have a byte order mark in the middle.
        if text := line.lstrip("\ufeff").strip():
            try:
                rows.append(_parse_row(number, text))
            except ValueError as error:
                raise BenchError(f"{name}, line {number}: {error}") from None
    if not rows:
        raise BenchError(f"{name} holds no requests")
    if skip >= len(rows):
        raise BenchError(f"--skip {skip} leaves none of the {len(rows)} rows of {name}")
    return rows[skip:][:limit]


def _lines(text: str) -> list[str]:
    return re.split(r"\r*\n|\r", text)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BenchError(f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None


def _parse_row(line: int, text: str) -> Row:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}: column {error.colno}); write one object a line") from None
    if not isinstance(value, dict):
        raise ValueError('expected an object such as {"messages": [...]}; write one object a line')
    fields = {key: item for key, item in value.items() if item is not None and key not in _IGNORED_FIELDS}
    category = fields.pop("category", None)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    _check_request(fields)
    return Row(line, None if category is None else str(category), fields)


def _check_request(fields: dict[str, Any]) -> None:
    if ("messages" in fields) == ("prompt" in fields):
        raise ValueError('a row needs either "messages" or "prompt"')
    if "prompt" in fields and not (isinstance(fields["prompt"], str) and fields["prompt"]):
        raise ValueError('"prompt" must be a string that is not empty')
    if "messages" in fields:
        messages = fields["messages"]
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise ValueError('"messages" must be a list of objects with "role" and "content"')
    max_tokens = fields.get("max_tokens", 1)
    if type(max_tokens) not in (int, float) or max_tokens < 1 or max_tokens % 1:
        raise ValueError(f'"max_tokens" must be a positive whole number, not {json.dumps(max_tokens)}')
    if "max_tokens" in fields:
        # pandas writes a column with gaps as floats.
        fields["max_tokens"] = int(max_tokens)
    if fields.get("n", 1) != 1:
        raise ValueError('"n" must be 1: time per token is defined for one reply')


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and ("content" in value or "tool_calls" in value)
