"""Splits a reply's text into reasoning, content and tool calls, in the same way wherever the text is cut.

What is not a call to a known tool stays content. The engine runs the same parser to learn where stop strings apply.
"""

import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from outrider.reply_format import CALL_CLOSE, CALL_OPEN, MISTRAL_ARGUMENTS, MISTRAL_CALL_ID, MISTRAL_CALLS
from outrider_services.gateway.chat.markup import (
    MISTRAL_FORMATS,
    MISTRAL_ID_LENGTH,
    OutputFormat,
    Reasoning,
    ToolFormat,
)
from outrider_services.gateway.chat.scanner import Reader, Scanner

_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # as in a chunk: only a call's first piece has its id


@dataclass(frozen=True)
class ChatFormat:
    """The engine's view of a reply's markup."""

    markup: OutputFormat

    @property
    def markers(self) -> frozenset[str]:
        return self.markup.markers

    def answer_finder(self) -> "MessageParser":
        return MessageParser(self.markup)


@dataclass
class _Pieces:
    """What one feed has found."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    answer: list[tuple[int, str]] = field(default_factory=list)  # the content by offset, with any space after a call
    names: dict[int, str] = field(default_factory=dict)  # of the calls begun, by index
    arguments: dict[int, list[str]] = field(default_factory=dict)


class MessageParser:
    def __init__(self, markup: OutputFormat) -> None:
        self.num_calls = 0
        self.num_settled = 0
        self._markup = markup
        self._text = Scanner()
        self._follows_call = False
        self._reader = self._read_message()

    def feed(self, text: str, *, is_last: bool) -> Delta:
        found = self._read(text, is_last)
        calls = []
        for index, arguments in found.arguments.items():
            call: dict[str, Any] = {"index": index, "function": {"arguments": "".join(arguments)}}
            if name := found.names.get(index):
                call |= {"id": self._new_id(), "type": "function", "function": {"name": name} | call["function"]}
            calls.append(call)
        return Delta("".join(found.reasoning), "".join(found.content), calls)

    def find_answer(self, text: str, *, is_last: bool) -> list[tuple[int, str]]:
        return self._read(text, is_last).answer

    def _read(self, text: str, is_last: bool) -> _Pieces:
        self._found = _Pieces()
        self._text.add(text, is_last=is_last)
        next(self._reader, None)
        return self._found

    def _read_message(self) -> Reader[None]:
        text, tool_format = self._text, self._markup.tool_format
        yield from self._read_reasoning()
        if tool_format is ToolFormat.LLAMA:
            while (yield from self._read_json("")):
                yield from self._skip(";")
        elif tool_format in MISTRAL_FORMATS:
            while opening := (yield from text.copy_until(MISTRAL_CALLS, self._add_content)):
                yield from self._read_mistral_calls(opening)
        elif tool_format:
            while opening := (yield from text.copy_until(CALL_OPEN, self._add_content)):
                if (yield from self._read_json(opening)):
                    yield from self._skip(CALL_CLOSE)
        yield from text.copy_rest(self._add_content)

    def _read_reasoning(self) -> Reader[None]:
        reasoning, (opening, closing) = self._markup.reasoning, self._markup.think
        if reasoning is Reasoning.BEGUN or (reasoning is Reasoning.POSSIBLE and (yield from self._skip(opening))):
            yield from self._text.take_space()
            yield from self._text.copy_until(closing, self._add_reasoning)
            yield from self._text.take_space()

    def _read_mistral_calls(self, opening: str) -> Reader[None]:
        """A JSON list of calls, or one call as NAME[ARGS]{...}."""
        text = self._text
        opening += yield from text.take_space()
        if bracket := (yield from text.accept("[")):
            opening += bracket
            while (yield from self._read_json(opening)):
                if not (opening := (yield from self._skip(","))):
                    yield from self._skip("]")
                    break
        elif not (name := (yield from text.take_word())):
            yield from self._read_json(opening)
        else:
            opening += name
            if marker := (yield from text.accept(MISTRAL_CALL_ID)):
                opening += marker + (yield from text.take_word())
            opening += yield from text.accept(MISTRAL_ARGUMENTS)
            if name in self._markup.tool_names and (yield from self._skip("{")):
                self._begin_call(name, "{")
                yield from text.copy_to_close(1, self._add_arguments)
            else:
                self._add_content(opening)

    def _read_json(self, opening: str) -> Reader[bool]:
        """Reads one JSON value. The arguments are passed on as they come if the name is first, as it usually is."""
        text, names = self._text, self._markup.tool_names
        opening += yield from text.take_space()
        parts: list[str] = []
        if (yield from text.peek()) in ("{", "["):
            yield from text.copy_to_bracket(parts.append)
            change = yield from text.copy_to_bracket(parts.append)
            if (header := _HEADER.fullmatch("".join(parts))) and header[1] in names:
                self._begin_call(header[1], "{")
                yield from text.copy_to_close(1, self._add_arguments)
                yield from text.copy_to_close(1, lambda further_fields: None)
                return True
            yield from text.copy_to_close(2 if change > 0 else 0, parts.append)
        calls = _parse_calls(value := "".join(parts))
        if not calls or any(name not in names for name, _ in calls):
            self._add_content(opening + value)
            return False
        for name, arguments in calls:
            self._begin_call(name, arguments)
        return True

    def _skip(self, expected: str) -> Reader[str]:
        """Takes and returns it, with the white space before it, if it comes next."""
        space = yield from self._text.take_space()
        if (yield from self._text.accept(expected)):
            return space + expected
        self._text.give_back(space)
        return ""

    # Each of these is given the text that the scanner took last.

    def _add_reasoning(self, text: str) -> None:
        self.num_settled = self._text.offset
        self._found.reasoning.append(text)

    def _add_content(self, text: str) -> None:
        self.num_settled = self._text.offset
        self._found.answer.append((self.num_settled - len(text), text))
        if content := text.lstrip() if self._follows_call else text:
            self._found.content.append(content)
            self._follows_call = False

    def _begin_call(self, name: str, arguments: str) -> None:
        self._found.names[self.num_calls] = name
        self.num_calls += 1
        self._follows_call = True
        self._add_arguments(arguments)

    def _add_arguments(self, text: str) -> None:
        self.num_settled = self._text.offset
        if text:
            self._found.arguments.setdefault(self.num_calls - 1, []).append(text)

    def _new_id(self) -> str:
        digits = uuid.uuid4().hex
        return digits[:MISTRAL_ID_LENGTH] if self._markup.tool_format in MISTRAL_FORMATS else f"call_{digits[:24]}"


def _parse_calls(text: str) -> list[tuple[str, str]]:
    """The names and arguments of a call or a list of calls. Empty for anything else."""
    try:
        content = from_json(text, allow_inf_nan=False, cache_strings=False)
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
