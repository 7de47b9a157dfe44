"""Gemma 4's tool-call format."""

from typing import Any

from outrider.reply_format import GEMMA_CALL_CLOSE, GEMMA_CALL_OPEN, GEMMA_QUOTE
from outrider.sampling.grammar.lark import arguments, literal
from outrider_services.gateway.chat.conversation import TemplateMessage
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import (
    CallSyntax,
    ToolFormat,
    with_object_arguments,
    with_text_as_reasoning,
)
from outrider_services.gateway.chat.tool_formats.gemma_reader import CALL_PREFIX, read_gemma


class GemmaFormat(ToolFormat):
    """<|tool_call>call:NAME{key:<|"|>text<|"|>,other:1}<tool_call|>, once for each call."""

    family = "Gemma"
    markers = (GEMMA_CALL_OPEN, GEMMA_CALL_CLOSE, GEMMA_QUOTE)
    opening_marker = GEMMA_CALL_OPEN
    ends_reasoning = True
    max_turns = 2048
    call_syntax = CallSyntax(f"function {literal(GEMMA_CALL_CLOSE)}", literal(GEMMA_CALL_OPEN))

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        return read_gemma(reply, is_thinking=False)

    def header_grammar(self, name: str) -> str:
        return literal(CALL_PREFIX + name)

    def arguments_grammar(self, schema: dict[str, Any], *, lenient: bool, name: str) -> str:
        return arguments(schema, "gemma", lenient=lenient, name=name)

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        messages = list(map(with_object_arguments, messages))
        if not traits.writes_text_after_results:
            return messages
        # The template would end the model's turn after that text, and open no other. It writes reasoning first.
        start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        return messages[:start] + list(map(with_text_as_reasoning, messages[start:]))
