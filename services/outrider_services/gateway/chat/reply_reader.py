"""The steps from which the parser and the tool formats are built. Each takes text from the scanner and adds events."""

import json
import re
from collections.abc import Callable, Mapping

from pydantic_core import from_json

from outrider.sampling.grammar.arguments.xml_values import ArgumentTypes
from outrider_services.gateway.chat.scanner import Reader, Scanner
from outrider_services.gateway.events import Event, ReasoningDelta, TextDelta, ToolArgumentsDelta, ToolCallStart

_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class ReplyReader:
    def __init__(
        self, tool_names: frozenset[str], argument_types: Mapping[str, ArgumentTypes], new_call_id: Callable[[], str]
    ) -> None:
        self.scanner = Scanner()
        self.tool_names = tool_names
        self.argument_types = argument_types
        self.num_settled = 0  # characters that are known to be reasoning, content or part of a call
        self.num_calls = 0
        self.events: list[Event] = []
        self.answer: list[tuple[int, str]] = []  # the content by offset, including any white space after a call
        self._new_call_id = new_call_id
        self._follows_call = False

    def read_json_calls(self, opening: str) -> Reader[bool]:
        """Reads one JSON value, and returns whether it was a call or a list of calls to known tools.

        If it was not, it becomes content, along with the `opening` text that came before it.
        The arguments are streamed as they come if the name is first, as it usually is.
        """
        scanner = self.scanner
        opening += yield from scanner.take_space()
        parts: list[str] = []
        if (yield from scanner.peek()) in ("{", "["):
            yield from scanner.copy_to_bracket(parts.append)
            depth_change = yield from scanner.copy_to_bracket(parts.append)
            if (header := _HEADER.fullmatch("".join(parts))) and header[1] in self.tool_names:
                yield from self.read_arguments(header[1])
                yield from scanner.copy_to_close(1, lambda further_fields: None)
                return True
            yield from scanner.copy_to_close(2 if depth_change > 0 else 0, parts.append)
        calls = _parse_calls(value := "".join(parts))
        if not calls or any(name not in self.tool_names for name, _ in calls):
            self.add_content(opening + value)
            return False
        for name, arguments in calls:
            self.begin_call(name, arguments)
        return True

    def read_call_list(self, opening: str) -> Reader[bool]:
        """Reads a list call by call, so that each is streamed. `opening` ends with the list's bracket."""
        while (yield from self.read_json_calls(opening)):
            if not (opening := (yield from self.scanner.skip(","))):
                yield from self.scanner.skip("]")
                return True
        return False

    def read_arguments(self, name: str) -> Reader[None]:
        """Begins a call to `name`, whose arguments' opening brace has just been taken, and reads them to their end."""
        self.begin_call(name, "{")
        yield from self.scanner.copy_to_close(1, self.add_arguments)

    # Each of these must be given the text that the scanner took last.

    def drop(self, text: str) -> None:
        self.num_settled = self.scanner.offset

    def add_reasoning(self, text: str) -> None:
        self.num_settled = self.scanner.offset
        if text:
            self.events.append(ReasoningDelta(text))

    def add_content(self, text: str) -> None:
        self.num_settled = self.scanner.offset
        self.answer.append((self.num_settled - len(text), text))
        if content := text.lstrip() if self._follows_call else text:
            self.events.append(TextDelta(content))
            self._follows_call = False

    def begin_call(self, name: str, arguments: str) -> None:
        self.events.append(ToolCallStart(self.num_calls, self._new_call_id(), name))
        self.num_calls += 1
        self._follows_call = True
        self.add_arguments(arguments)

    def add_to_string(self, text: str) -> None:
        """Adds to a string in the arguments, in a format that has no escapes."""
        self.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def add_arguments(self, text: str) -> None:
        self.num_settled = self.scanner.offset
        if text:
            self.events.append(ToolArgumentsDelta(self.num_calls - 1, text))


def _parse_calls(text: str) -> list[tuple[str, str]]:
    """Returns the name and arguments of a call, or of each in a list of calls. For anything else it returns []."""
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
