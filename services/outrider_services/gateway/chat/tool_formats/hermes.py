"""Hermes' tool-call format, which Qwen uses too."""

from typing import Any

from outrider.reply_format import CALL_CLOSE, CALL_OPEN
from outrider.sampling.grammar.lark import literal
from outrider_services.gateway.chat.conversation import TemplateMessage
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import CallSyntax, ToolFormat, as_json_text, with_calls_as_content


class HermesFormat(ToolFormat):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, once for each call."""

    family = "Hermes"
    markers = (CALL_OPEN, CALL_CLOSE)
    opening_marker = CALL_OPEN
    call_syntax = CallSyntax(rf'"\n" function "}}" "\n" {literal(CALL_CLOSE)}', rf'"\n" {literal(CALL_OPEN)}')

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        while opening := (yield from reply.scanner.copy_until(CALL_OPEN, reply.add_content)):
            if (yield from reply.read_json_calls(opening)):
                yield from reply.scanner.skip(CALL_CLOSE)

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        if not traits.drops_earlier_calls:  # as SmolLM3's does
            return messages
        return [with_calls_as_content(each, map(call_as_text, each.get("tool_calls", ()))) for each in messages]


def call_as_text(call: dict[str, Any]) -> str:
    return f"{CALL_OPEN}\n{as_json_text(call['function'])}\n{CALL_CLOSE}"
