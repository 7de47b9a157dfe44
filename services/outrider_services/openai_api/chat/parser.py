"""Splits a reply's text into reasoning, content and tool calls, in the same way wherever the text is cut.

The readers are generators, which yield when they need more text. What is not a call to a known tool stays content.
"""

import json
import re
import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from pydantic_core import from_json

from outrider_services.openai_api.chat.markup import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    Markup,
    Reasoning,
    ToolFormat,
)

_Result = TypeVar("_Result")
_Reader: TypeAlias = Generator[None, None, _Result]

_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_SLICE_CHARACTERS = 256  # the buffer is copied as it is read, so it is kept short


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # as in a chunk: only a call's first piece has its id


class _Nesting:
    """Follows the brackets of JSON."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._is_escaped = False

    def read(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")


class MessageParser:
    def __init__(self, markup: Markup) -> None:
        self.num_calls = 0
        self._markup = markup
        self._buffer = ""
        self._has_ended = False
        self._reader = self._read_message()

    def feed(self, text: str, *, is_last: bool) -> Delta:
        self._delta = Delta()
        for start in range(0, len(text), _SLICE_CHARACTERS):
            self._buffer += text[start : start + _SLICE_CHARACTERS]
            next(self._reader)
        if is_last:
            self._has_ended = True
            next(self._reader, None)
        return self._delta

    def _read_message(self) -> _Reader[None]:
        reasoning, tool_format = self._markup.reasoning, self._markup.tool_format
        if reasoning is Reasoning.BEGUN or (reasoning is Reasoning.POSSIBLE and (yield from self._accept(THINK_OPEN))):
            yield from self._take_space()
            yield from self._copy_until(THINK_CLOSE, self._add_reasoning)
            yield from self._take_space()
        if tool_format is ToolFormat.LLAMA:
            while (yield from self._read_calls("")):
                yield from self._accept(";")
                yield from self._take_space()
        elif tool_format:
            while opening := (yield from self._copy_until(CALL_OPEN, self._add_content)):
                if (yield from self._read_calls(opening)):
                    yield from self._accept(CALL_CLOSE)
                    yield from self._take_space()
        while (yield from self._has_text()):
            self._add_content(self._take(len(self._buffer)))

    def _read_calls(self, opening: str) -> _Reader[bool]:
        """Reads one JSON value. The arguments are passed on as they come if the name is first, as it usually is."""
        opening += yield from self._take_space()
        text, nesting = "", _Nesting()
        while (yield from self._has_text()) and (nesting.depth or (not text and self._buffer[0] in "{[")):
            text += self._take(1)
            nesting.read(text[-1])
            if nesting.depth == 2 and (header := _HEADER.fullmatch(text)) and header[1] in self._markup.tool_names:
                self._begin_call(header[1], "{")
                while nesting.depth > 1 and (yield from self._has_text()):
                    nesting.read(character := self._take(1))
                    self._add_arguments(character)
                while nesting.depth and (yield from self._has_text()) and self._buffer[0] != CALL_CLOSE[0]:
                    nesting.read(self._take(1))  # any further fields, and the closing brace
                return True
        calls = _parse_calls(text)
        if not calls or any(name not in self._markup.tool_names for name, _ in calls):
            self._add_content(opening + text)
            return False
        for name, arguments in calls:
            self._begin_call(name, arguments)
        return True

    def _copy_until(self, marker: str, add: Callable[[str], None]) -> _Reader[str]:
        """Returns the marker with the white space before it, or nothing if the text ends first."""
        while (start := self._buffer.find(marker)) < 0 and not self._has_ended:
            partial = max(size for size in range(len(marker)) if self._buffer.endswith(marker[:size]))
            add(self._take(len(self._buffer[: len(self._buffer) - partial].rstrip())))
            yield
        if start < 0:
            add(self._take(len(self._buffer)))
            return ""
        size = len(self._buffer[:start].rstrip())
        add(self._take(size))
        return self._take(start - size + len(marker))

    def _accept(self, expected: str) -> _Reader[bool]:
        """Takes it, and the white space before it, if it comes next."""
        while (text := self._buffer.lstrip()) != expected and expected.startswith(text) and not self._has_ended:
            yield
        if text.startswith(expected):
            self._buffer = text[len(expected) :]
        return text.startswith(expected)

    def _take_space(self) -> _Reader[str]:
        while not self._buffer.lstrip() and not self._has_ended:
            yield
        return self._take(len(self._buffer) - len(self._buffer.lstrip()))

    def _has_text(self) -> _Reader[bool]:
        while not self._buffer and not self._has_ended:
            yield
        return bool(self._buffer)

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_content(self, text: str) -> None:
        self._delta.content += text

    def _begin_call(self, name: str, arguments: str) -> None:
        call = {"index": self.num_calls, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self._delta.calls.append(call | {"function": {"name": name, "arguments": arguments}})
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._delta.calls:
            self._delta.calls.append({"index": self.num_calls - 1, "function": {"arguments": ""}})
        self._delta.calls[-1]["function"]["arguments"] += text


def _parse_calls(text: str) -> list[tuple[str, str]]:
    """The names and arguments of a call or a list of calls. Empty for anything else."""
    try:
        content = from_json(text, allow_inf_nan=False)
    except ValueError:
        return []
    calls = []
    for call in content if isinstance(content, list) else [content]:
        match call:
            case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
                calls.append((name, json.dumps(arguments, ensure_ascii=False)))
            case {"name": str(name), **others} if not others:
                calls.append((name, "{}"))
            case _:
                return []
    return calls
