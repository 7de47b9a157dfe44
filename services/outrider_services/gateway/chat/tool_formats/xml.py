"""The tool-call format of Qwen3.5 and Qwen3-Coder. The parser turns its parameters into JSON."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outrider.reply_format import CALL_CLOSE, CALL_OPEN
from outrider.sampling.grammar.arguments.xml_values import (
    ONLY_STRING,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    ArgumentTypes,
    Types,
    find_argument_types,
    to_json,
)
from outrider.sampling.grammar.lark import arguments, literal
from outrider_services.gateway.chat.conversation import TemplateMessage, ToolDefinition
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader, Scanner
from outrider_services.gateway.chat.template_traits import TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import CallSyntax, ToolFormat, with_object_arguments

FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
_NAME = re.compile(r"[^>]*")
_BEFORE_NAME = literal(f"\n{FUNCTION_OPEN}")


class XmlFormat(ToolFormat):
    """<tool_call><function=NAME><parameter=KEY>value</parameter>...</function></tool_call>, with each on a new line."""

    family = "XML"
    markers = (CALL_OPEN, CALL_CLOSE)
    opening_marker = CALL_OPEN
    short_opening = FUNCTION_OPEN  # Qwen3-Coder may leave <tool_call> out.
    ends_reasoning = True  # Qwen3.5 may leave </think> out.
    call_syntax = CallSyntax(
        rf'function {literal(FUNCTION_CLOSE)} "\n" {literal(CALL_CLOSE)}',
        rf'"\n" {literal(CALL_OPEN)} {_BEFORE_NAME}',
        before=_BEFORE_NAME,
    )

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        while opening := (yield from reply.scanner.copy_until_any((CALL_OPEN, FUNCTION_OPEN), reply.add_content)):
            yield from _read_call(reply, opening, reply.add_content)

    def read_reasoning(self, reply: ReplyReader, closing: str) -> Reader[None]:
        """What follows a call is content, but for a late closing marker."""
        add = reply.add_reasoning
        while (opening := (yield from reply.scanner.copy_until_any((CALL_OPEN, closing), add))).endswith(CALL_OPEN):
            if (yield from _read_call(reply, opening, add)):
                add = reply.add_content

    def header_grammar(self, name: str) -> str:
        return literal(f"{name}>\n")

    def arguments_grammar(self, schema: dict[str, Any], *, lenient: bool, name: str) -> str:
        return arguments(schema, "xml", lenient=lenient, name=name)

    def find_argument_types(self, tools: Sequence[ToolDefinition]) -> Mapping[str, ArgumentTypes]:
        return {tool.name: find_argument_types(tool.parameters) for tool in tools}

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        return list(map(with_object_arguments, messages))


def _read_call(reply: ReplyReader, opening: str, add: Callable[[str], None]) -> Reader[bool]:
    """Returns whether a call to a known tool follows `opening`. If none does, `add` gets the text that was taken."""
    scanner = reply.scanner
    if opening.endswith(CALL_OPEN):
        opening += yield from scanner.skip(FUNCTION_OPEN)
    name = (yield from scanner.take_word()) if opening.endswith(FUNCTION_OPEN) else ""
    if name not in reply.tool_names or not (yield from scanner.accept(">")):
        add(opening + name)
        return False
    yield from _read_parameters(reply, name)
    yield from scanner.skip(CALL_CLOSE)
    return True


def _read_parameters(reply: ReplyReader, name: str) -> Reader[None]:
    """The JSON is closed only if the call is, so that a call that was cut short does not look whole."""
    scanner, types, separator = reply.scanner, reply.argument_types[name], ""
    reply.begin_call(name, "{")
    while tag := (yield from scanner.copy_until_any((PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE), reply.drop)):
        if not tag.endswith(PARAMETER_OPEN):
            reply.add_arguments("}")
            return
        key = yield from scanner.take_run(_NAME)
        if (yield from scanner.accept(">")):
            reply.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from _read_value(reply, types.of(key))
            separator = ", "


def _read_value(reply: ReplyReader, types: Types) -> Reader[None]:
    """A string is streamed. Any other value waits for its end, since it may turn out to be a string."""
    if types == ONLY_STRING:
        reply.add_arguments('"')
        if (yield from _copy_value(reply.scanner, reply.add_to_string)):
            reply.add_arguments('"')
    else:
        parts: list[str] = []
        if (yield from _copy_value(reply.scanner, parts.append)):
            reply.add_arguments(to_json("".join(parts), types))


def _copy_value(scanner: Scanner, add: Callable[[str], None]) -> Reader[bool]:
    """Copies a value without the line break at each end, and returns whether it was closed.

    Nothing is escaped in it. So a closing tag ends it only if the rest of a call follows, and is otherwise text.
    """
    yield from scanner.accept("\n")
    while found := (yield from scanner.copy_until_any((PARAMETER_CLOSE, FUNCTION_CLOSE), add)):
        if found.endswith(PARAMETER_CLOSE):
            after = (yield from scanner.skip(PARAMETER_OPEN)) or (yield from scanner.skip(FUNCTION_CLOSE))
            is_end = bool(after) or (yield from _is_last_tag(scanner)) or not (yield from scanner.peek())
            scanner.give_back(after)
        elif is_end := (yield from _is_last_tag(scanner)):  # The model has left out the last </parameter>.
            scanner.give_back(FUNCTION_CLOSE)
        if is_end:
            add(found.removesuffix(found.lstrip()).removesuffix("\n"))
            return True
        add(found)
    return False


def _is_last_tag(scanner: Scanner) -> Reader[bool]:
    """Returns whether </tool_call> is all that is left of the reply. It takes nothing."""
    tag = yield from scanner.skip(CALL_CLOSE)
    is_last = bool(tag) and not (yield from scanner.peek())
    scanner.give_back(tag)
    return is_last
