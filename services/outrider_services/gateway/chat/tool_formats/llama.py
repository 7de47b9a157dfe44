"""Llama 3's tool-call format."""

from outrider.sampling.grammar.lark import literal
from outrider_services.gateway.chat.conversation import TemplateMessage
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import CallSyntax, ToolFormat


class LlamaFormat(ToolFormat):
    """The reply is {"name": ..., "parameters": ...}, or several of those between semicolons."""

    family = "Llama"
    markers = ()
    opening_marker = ""
    bare_opening = r"\{|\["
    call_syntax = CallSyntax('function "}"', literal("; "))

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        while (yield from reply.read_json_calls("")):
            yield from reply.scanner.skip(";")

    def header_grammar(self, name: str) -> str:
        return literal(f'{{"name": "{name}", "parameters": ')

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        return [part for message in messages for part in _split_calls(message)]


def _split_calls(message: TemplateMessage) -> list[TemplateMessage]:
    """Returns one message for each call, since the template rejects a message with several."""
    if len(calls := message.get("tool_calls", ())) < 2:
        return [message]
    later = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [message | {"tool_calls": calls[:1]}, *later]
