"""Granite 3's and Phi-4-mini's tool-call formats: a marker, and then a JSON list of calls."""

import json

from outrider.reply_format import CALL_CLOSE, CALL_OPEN, LIST_CLOSE, LIST_OPEN
from outrider.sampling.grammar.lark import literal
from outrider_services.gateway.chat.conversation import Conversation, TemplateMessage
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import (
    CallSyntax,
    MessagesAndTools,
    ToolFormat,
    as_json_text,
    with_calls_as_content,
)


class _ListFormat(ToolFormat):
    """Granite 3.1 writes <tool_call>, whatever its prompt asks for, and both models may leave the marker out."""

    markers = (LIST_OPEN, LIST_CLOSE, CALL_OPEN, CALL_CLOSE)
    opening_marker = LIST_OPEN
    other_openings = (CALL_OPEN,)
    bare_opening = r"\[\s*\{"
    call_syntax = CallSyntax('function "}"', literal(", "), before='"["', after='"]"')

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        scanner = reply.scanner
        if opening := (yield from scanner.skip("[")):
            yield from reply.read_call_list(opening)
        while opening := (yield from scanner.copy_until_any((LIST_OPEN, CALL_OPEN), reply.add_content)):
            bracket = yield from scanner.skip("[")
            if (yield from reply.read_call_list(opening + bracket) if bracket else reply.read_json_calls(opening)):
                yield from scanner.skip(LIST_CLOSE if opening.endswith(LIST_OPEN) else CALL_CLOSE)


class GraniteFormat(_ListFormat):
    """<|tool_call|>[{"name": ..., "arguments": ...}, ...]"""

    family = "Granite"

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        if traits.drops_results:  # Granite 3.0 has another name for their role.
            messages = [each | {"role": "tool_response"} if each["role"] == "tool" else each for each in messages]
        return [_write_calls(message, "") for message in messages] if traits.drops_earlier_calls else messages


class PhiFormat(_ListFormat):
    """The same, and then <|/tool_call|>. The template takes the tools as text, in a field of the system message."""

    family = "Phi"
    call_syntax = CallSyntax('function "}"', literal(", "), before='"["', after=f'"]" {literal(LIST_CLOSE)}?')

    def adapt(self, conversation: Conversation, traits: TemplateTraits) -> MessagesAndTools:
        messages = [_write_calls(message.for_template(), LIST_CLOSE) for message in conversation.messages]
        if conversation.tools:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": "You are a helpful assistant with some tools."})
            messages[0]["tools"] = json.dumps([tool.describe() for tool in conversation.tools], ensure_ascii=False)
        return messages, []


def _write_calls(message: TemplateMessage, closing: str) -> TemplateMessage:
    if not (functions := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    return with_calls_as_content(message, [LIST_OPEN + as_json_text(functions) + closing])
