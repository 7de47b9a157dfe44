"""Hermes' tool-call format, which Qwen uses too."""

import json
from typing import Any

from outrider.reply_format import CALL_CLOSE, CALL_OPEN, MARKERS
from outrider.sampling.grammar.lark import literal
from outrider.text.chat_prompt import match_any
from outrider_services.gateway.chat.conversation import TemplateMessage
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import CallSyntax, ToolFormat

_MARKER = match_any(MARKERS)


class HermesFormat(ToolFormat):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, once for each call."""

    markers = (CALL_OPEN, CALL_CLOSE)
    opening_marker = CALL_OPEN
    call_syntax = CallSyntax(rf'"\n" function "}}" "\n" {literal(CALL_CLOSE)}', rf'"\n" {literal(CALL_OPEN)}')

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        while opening := (yield from reply.scanner.copy_until(CALL_OPEN, reply.add_content)):
            if (yield from reply.read_json_calls(opening)):
                yield from reply.scanner.skip(CALL_CLOSE)

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        return list(map(_with_calls_as_content, messages)) if traits.drops_earlier_calls else messages


def _with_calls_as_content(message: TemplateMessage) -> TemplateMessage:
    """SmolLM3's template takes tools, but expects the calls in the text, as the model wrote them."""
    if not message.get("tool_calls"):
        return message
    parts = filter(None, [message["content"], *map(call_as_text, message["tool_calls"])])
    return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": "\n".join(parts)}


def call_as_text(call: dict[str, Any]) -> str:
    """A marker in the arguments is escaped, since in the assistant's text it would become the model's own token."""
    function = json.dumps(call["function"], ensure_ascii=False)
    text = _MARKER.sub(lambda found: f"\\u{ord(found[0][0]):04x}{found[0][1:]}", function)
    return f"{CALL_OPEN}\n{text}\n{CALL_CLOSE}"
