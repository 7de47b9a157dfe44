"""Hermes' tool-call format, which Qwen uses too."""

from outrider.reply_format import CALL_CLOSE, CALL_OPEN
from outrider.sampling.grammar.lark import literal
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.tool_formats.base import CallSyntax, ToolFormat


class HermesFormat(ToolFormat):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, once for each call."""

    markers = (CALL_OPEN, CALL_CLOSE)
    opening_marker = CALL_OPEN
    call_syntax = CallSyntax(rf'"\n" function "}}" "\n" {literal(CALL_CLOSE)}', rf'"\n" {literal(CALL_OPEN)}')

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        while opening := (yield from reply.scanner.copy_until(CALL_OPEN, reply.add_content)):
            if (yield from reply.read_json_calls(opening)):
                yield from reply.scanner.skip(CALL_CLOSE)
