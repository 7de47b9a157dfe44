"""Reads a reply of Gemma 4, and turns its calls' arguments into JSON."""

import json
import re

from outrider.reply_format import GEMMA_CALL_CLOSE, GEMMA_CALL_OPEN, GEMMA_QUOTE, GEMMA_THINK
from outrider.sampling.grammar.arguments.xml_values import ALL_TYPES, to_json
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader

CALL_PREFIX = "call:"
_BARE_KEY, _BARE_VALUE = re.compile(r"[^:,{}\[\]<]*"), re.compile(r"[^,{}\[\]<]*")
_IN_JSON_STRING = re.compile(r'[^"\\]*')
_CLOSING = {"{": "}", "[": "]"}


def read_gemma(reply: ReplyReader, *, is_thinking: bool) -> Reader[None]:
    """The model may open its thought channel again, close one that is not open, or begin a call inside it."""
    scanner, (opening, closing) = reply.scanner, GEMMA_THINK
    markers = (opening, closing, *[GEMMA_CALL_OPEN] * bool(reply.tool_names))
    while True:
        add = reply.add_reasoning if is_thinking else reply.add_content
        if not (found := (yield from scanner.copy_until_any(markers, add))):
            return
        if found.endswith(GEMMA_CALL_OPEN):
            word = yield from scanner.take_word()
            if (name := word.removeprefix(CALL_PREFIX)) in reply.tool_names and (yield from scanner.skip("{")):
                reply.begin_call(name, "{")
                yield from _read_arguments(reply)
                yield from scanner.skip(GEMMA_CALL_CLOSE)
                is_thinking = False
            else:
                add(found + word)
            continue
        was_thinking, is_thinking = is_thinking, found.endswith(opening)
        if is_thinking or was_thinking:
            reply.drop((yield from scanner.take_space()))


def _read_arguments(reply: ReplyReader) -> Reader[None]:
    """Reads on from the first brace to the last. If the call breaks off, so does the JSON."""
    scanner, open_brackets = reply.scanner, ["{"]
    is_key, separator = True, ""  # A comma is written with the next item, so that one at the end is left out.
    while open_brackets:
        yield from scanner.take_space()
        if (character := (yield from scanner.peek())) in ("}", "]", ",", ":"):
            yield from scanner.take_character()
            if character in "}]":
                reply.add_arguments(_CLOSING[open_brackets.pop()])
            is_key = character == "," and open_brackets[-1] == "{"
            separator = {",": ", ", ":": ": "}.get(character, "")
            continue
        quote = yield from scanner.accept(GEMMA_QUOTE)
        if not quote and character in ("", "<"):
            return
        reply.add_arguments(separator)
        separator = ""
        if quote:
            yield from _read_string(reply)
        elif character in _CLOSING:
            open_brackets.append((yield from scanner.take_character()))
            reply.add_arguments(character)
            is_key = character == "{"
        elif character == '"':
            yield from _read_json_string(reply)
        else:
            word = (yield from scanner.take_run(_BARE_KEY if is_key else _BARE_VALUE)).rstrip()
            word = word[1:-1] if len(word) > 1 and word[0] == word[-1] == "'" else word
            reply.add_arguments(json.dumps(word, ensure_ascii=False) if is_key else to_json(word, ALL_TYPES))


def _read_string(reply: ReplyReader) -> Reader[None]:
    """Nothing is escaped in it. So a quote ends it only if the rest of a call follows, and is otherwise text."""
    reply.add_arguments('"')
    while found := (yield from reply.scanner.copy_until(GEMMA_QUOTE, reply.add_to_string)):
        space = yield from reply.scanner.take_space()
        if (yield from reply.scanner.peek()) in ("", ",", ":", "}", "]"):
            reply.add_to_string(found.removesuffix(GEMMA_QUOTE))
            reply.add_arguments('"')
            return
        reply.add_to_string(found + space)


def _read_json_string(reply: ReplyReader) -> Reader[None]:
    scanner = reply.scanner
    reply.add_arguments((yield from scanner.take_character()))
    while True:
        reply.add_arguments((yield from scanner.take_run(_IN_JSON_STRING)))
        reply.add_arguments(character := (yield from scanner.take_character()))
        if character != "\\":
            return
        reply.add_arguments((yield from scanner.take_character()))
