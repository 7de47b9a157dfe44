"""Files of requests: JSONL, a JSON array, or plain text with one chat message a line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from outrider_services.command_error import CommandError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# Rows taken from a request log carry these, but the run decides them.
_IGNORED_FIELDS = ("model", "stream", "stream_options", "cache_salt", "cache_prompt", "store")
_ARRAY_START = re.compile(r'\s*\[\s*[]{"]')
_OBJECT_START = re.compile(r'\s*\{\s*"')
_SEPARATOR = re.compile(r"[\s,]*")


class _BadLine(Exception):
    """Holds the line's number, and the cause."""


@dataclass(frozen=True)
class Row:
    line: int
    category: str | None
    fields: dict[str, Any]

    @property
    def is_chat(self) -> bool:
        return "messages" in self.fields

    def unanswered(self) -> "Row":
        """Without a chat's own last answer, which is left for the target to give."""
        if len(messages := self.fields.get("messages", [])) > 1 and messages[-1]["role"] == "assistant":
            return replace(self, fields=self.fields | {"messages": messages[:-1]})
        return self


def read_workload(path: Path | None, skip: int = 0, limit: int | None = None) -> list[Row]:
    name = path or "the built-in workload"
    try:
        rows = [_parse_row(line, value) for line, value in _read_values(path or BUILT_IN)]
    except _BadLine as error:
        raise CommandError(f"{name}, line {error.args[0]}: {error.args[1]}") from None
    if not rows:
        raise CommandError(f"{name} holds no requests")
    if skip >= len(rows):
        raise CommandError(f"--skip {skip} leaves none of the {len(rows)} rows of {name}")
    return rows[skip:][:limit]


def _read_values(path: Path) -> Iterator[tuple[int, Any]]:
    # Not splitlines(): JSON strings may hold U+2028 and its kin unescaped.
    # Files that were joined with cat have a byte order mark in the middle.
    lines = [line.lstrip("\ufeff").strip() for line in re.split(r"\r*\n|\r", _read_text(path))]
    text = "\n".join(lines)
    if _ARRAY_START.match(text) and (path.suffix.lower() != ".txt" or text.rstrip().endswith("]")):
        yield from _read_array(text)
        return
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _OBJECT_START.match(text)
    for number, line in enumerate(lines, start=1):
        if line:
            try:
                yield number, json.loads(line) if is_json else line
            except json.JSONDecodeError as error:
                raise _BadLine(
                    number, f"not JSON ({error.msg}: column {error.colno}); write one object a line"
                ) from None


def _read_array(text: str) -> Iterator[tuple[int, Any]]:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise _BadLine(error.lineno, f"not a JSON array ({error.msg})") from None
    # The text is valid, so walking it again only finds the line on which each value starts.
    decoder, line, start, end = json.JSONDecoder(), 1, 0, text.index("[") + 1
    for value in values:
        previous, start = start, _SEPARATOR.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", previous, start)
        end = decoder.raw_decode(text, start)[1]
        yield line, value


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise CommandError(f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None


def _parse_row(line: int, value: Any) -> Row:
    if isinstance(value, str) and value:
        value = {"messages": [{"role": "user", "content": value}]}
    if not isinstance(value, dict):
        raise _BadLine(line, 'expected an object such as {"messages": [...]}; write one object a line')
    fields = {key: item for key, item in value.items() if item is not None and key not in _IGNORED_FIELDS}
    category = fields.pop("category", None)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    try:
        _check_request(fields)
    except ValueError as error:
        raise _BadLine(line, str(error)) from None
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
