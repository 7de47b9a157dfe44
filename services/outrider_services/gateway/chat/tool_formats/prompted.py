"""Tools for a model whose template knows none: the prompt describes them, and asks for Hermes' format."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from outrider.reply_format import CALL_CLOSE, CALL_OPEN
from outrider_services.gateway.chat.conversation import (
    ChatMessage,
    Conversation,
    TemplateMessage,
    ToolDefinition,
    is_call_or_result,
)
from outrider_services.gateway.chat.template_traits import TemplateTraits, WritesEarlierCalls
from outrider_services.gateway.chat.tool_formats.base import MessagesAndTools
from outrider_services.gateway.chat.tool_formats.hermes import HermesFormat, call_as_text

_INSTRUCTIONS = f"""You can call these functions, each given as a JSON schema:
<tools>
{{tools}}
</tools>

To call a function, answer in this form, once for each call:
{CALL_OPEN}
{{{{"name": "function_name", "arguments": {{{{"argument_name": "value"}}}}}}}}
{CALL_CLOSE}
If no function is needed, answer in words."""
_AFTER_RESULTS = "\n\nNow answer me in words, unless you need another call."  # or a small model repeats its call


class PromptedFormat(HermesFormat):
    def adapt(self, conversation: Conversation, traits: TemplateTraits) -> MessagesAndTools:
        tools, writes_calls = conversation.tools, traits.writes_earlier_calls
        if not tools and _writes_every_call(conversation.messages, writes_calls):
            messages = [_with_text_arguments(message, writes_calls) for message in conversation.messages]
        else:
            messages = _write_calls_as_text([message.for_template() for message in conversation.messages])
        return _add_instructions(messages, tools) if tools else messages, []


def _writes_every_call(messages: Sequence[ChatMessage], writes_calls: WritesEarlierCalls) -> bool:
    """Returns whether the template itself can write all the earlier calls in these messages."""
    if writes_calls is WritesEarlierCalls.WITHOUT_CONTENT:
        return not any(message.tool_calls and message.content for message in messages)
    return writes_calls is WritesEarlierCalls.ALWAYS


def _with_text_arguments(message: ChatMessage, writes_calls: WritesEarlierCalls) -> TemplateMessage:
    fields = message.for_template()
    for call, sent in zip(fields.get("tool_calls", ()), message.tool_calls, strict=True):
        call["function"]["arguments"] = sent.arguments if isinstance(sent.arguments, str) else _as_json(sent.arguments)
    if message.tool_calls and writes_calls is WritesEarlierCalls.WITHOUT_CONTENT:
        fields["content"] = None
    return fields


def _write_calls_as_text(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """A call or result joins a neighbouring message of the same speaker, since turns may have to alternate."""
    turns = [[message] for message in messages[:1]]
    for before, message in pairwise(messages):
        if _speaker(before) == _speaker(message) and (is_call_or_result(before) or is_call_or_result(message)):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_merge_turn(turn) for turn in turns]


def _speaker(message: TemplateMessage) -> Any:
    return "user" if message["role"] == "tool" else message["role"]


def _merge_turn(turn: list[TemplateMessage]) -> TemplateMessage:
    fields: TemplateMessage = {"role": _speaker(turn[0])}
    parts: list[str] = []  # A line break comes before each text. They are joined at the end, to copy each only once.
    for message in turn:
        if message["role"] == "tool":
            parts += ["\n", "Result of the call: ", message["content"]]
            continue
        fields |= {name: value for name, value in message.items() if name != "tool_calls"}
        if message["content"]:
            parts += ["\n\n", message["content"]]
        for call in message.get("tool_calls", ()):
            parts += ["\n", call_as_text(call)]
    if turn[-1]["role"] == "tool":
        parts.append(_AFTER_RESULTS)
    return fields | {"content": "".join(parts[1:])}


def _add_instructions(messages: list[TemplateMessage], tools: Sequence[ToolDefinition]) -> list[TemplateMessage]:
    system, rest = ([messages[0]["content"]], messages[1:]) if messages[0]["role"] == "system" else ([], messages)
    parts = [*system, _INSTRUCTIONS.format(tools="\n".join(map(_describe_tool, tools)))]
    return [{"role": "system", "content": "\n\n".join(parts)}, *rest]


def _describe_tool(tool: ToolDefinition) -> str:
    return _as_json({"type": "function", "function": tool.describe()})


def _as_json(content: object) -> str:
    return json.dumps(content, ensure_ascii=False)
