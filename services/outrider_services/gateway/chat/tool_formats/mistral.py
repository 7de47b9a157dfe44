"""Mistral's two tool-call formats."""

import hashlib
import uuid
from itertools import pairwise

from outrider.reply_format import MISTRAL_ARGUMENTS, MISTRAL_CALL_ID, MISTRAL_CALLS, MISTRAL_THINK
from outrider.sampling.grammar.lark import literal
from outrider_services.gateway.chat.conversation import TemplateMessage, is_call_or_result
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import MISTRAL_ID_LENGTH, TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import CallSyntax, ToolFormat

_CALL_ID = f"/[A-Za-z0-9]{{{MISTRAL_ID_LENGTH}}}/"
_ID_FIELD = literal(', "id": "') + f" {_CALL_ID} " + literal('"')  # these models were trained to write one


class _MistralFormat(ToolFormat):
    """The two formats differ in their grammars alone: the parser reads either."""

    family = "Mistral"
    markers = (MISTRAL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS)
    opening_marker = MISTRAL_CALLS

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        scanner = reply.scanner
        while opening := (yield from scanner.copy_until(MISTRAL_CALLS, reply.add_content)):
            opening += yield from scanner.take_space()
            if bracket := (yield from scanner.accept("[")):
                yield from reply.read_call_list(opening + bracket)
            elif name := (yield from scanner.take_word()):
                yield from _read_named_call(reply, opening + name, name)
            else:
                yield from reply.read_json_calls(opening)

    @staticmethod
    def new_call_id() -> str:
        return uuid.uuid4().hex[:MISTRAL_ID_LENGTH]

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        if not traits.takes_any_call_id:
            messages = [_shorten_ids(message) for message in messages]
        if traits.needs_thinking_parts:
            messages = [_with_reasoning_as_content(message) for message in messages]
        if traits.takes_user_after_result:
            return messages
        return _alternate_turns(messages, "" if traits.takes_empty_reply else " ")


class MistralListFormat(_MistralFormat):
    """[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]"""

    call_syntax = CallSyntax(f'function ({_ID_FIELD})? "}}"', literal(", "), before='" "? "["', after='"]"')


class MistralNamedFormat(_MistralFormat):
    """[TOOL_CALLS]name[ARGS]{...}, once for each call."""

    call_syntax = CallSyntax("function", literal(MISTRAL_CALLS))

    def header_grammar(self, name: str) -> str:
        return f"{literal(name)} ({literal(MISTRAL_CALL_ID)} {_CALL_ID})? {literal(MISTRAL_ARGUMENTS)}"


def _read_named_call(reply: ReplyReader, opening: str, name: str) -> Reader[None]:
    scanner = reply.scanner
    if marker := (yield from scanner.accept(MISTRAL_CALL_ID)):
        opening += marker + (yield from scanner.take_word())
    opening += yield from scanner.accept(MISTRAL_ARGUMENTS)
    if name in reply.tool_names and (yield from scanner.skip("{")):
        yield from reply.read_arguments(name)
    else:
        reply.add_content(opening)


def _with_reasoning_as_content(message: TemplateMessage) -> TemplateMessage:
    """It gives the same prompt as the thinking part that Ministral 3's template takes."""
    if not (reasoning := message.get("reasoning_content")):
        return message
    return message | {"content": reasoning.join(MISTRAL_THINK) + message["content"]}


def _shorten_ids(message: TemplateMessage) -> TemplateMessage:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _shorten(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _shorten(message.get("tool_call_id", ""))}
    return message


def _shorten(call_id: str) -> str:
    """One id always gives the same result, so that a result matches its call and the prompt's prefix stays cached."""
    if len(call_id) == MISTRAL_ID_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:MISTRAL_ID_LENGTH]


def _alternate_turns(messages: list[TemplateMessage], empty_reply: str) -> list[TemplateMessage]:
    """The older templates skip calls and results, and require user and assistant to alternate in the rest."""
    roles = [message["role"] for message in messages if not is_call_or_result(message)]
    if all(before != role for before, role in pairwise(roles)):
        return messages
    turns = messages[:1]
    for before, message in pairwise(messages):
        if before["role"] == "tool" and message["role"] == "user":
            turns.append({"role": "assistant", "content": empty_reply})
        if before["role"] == "assistant" and "tool_calls" not in before and "tool_calls" in message:
            turns[-1] = message | {"content": "\n\n".join(filter(None, [before["content"], message["content"]]))}
        else:
            turns.append(message)
    return turns
