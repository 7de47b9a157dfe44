"""Harmony, gpt-oss's format: how earlier turns reach its template, and the grammar of a call."""

import json
from collections import deque
from typing import Any

from outrider.reply_format import HARMONY_CHANNEL, HARMONY_CONSTRAIN, HARMONY_END, HARMONY_MARKERS, HARMONY_MESSAGE
from outrider.sampling.grammar.lark import literal
from outrider_services.gateway.chat.conversation import Conversation, TemplateMessage
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import TemplateTraits
from outrider_services.gateway.chat.tool_formats.base import (
    CallSyntax,
    MessagesAndTools,
    ToolFormat,
    with_text_as_reasoning,
)
from outrider_services.gateway.chat.tool_formats.harmony_reader import FUNCTIONS, NEXT_MESSAGE, read_harmony

_CONTENT_TYPES = ("", " json", f" {HARMONY_CONSTRAIN}json", f"{HARMONY_CONSTRAIN}json")
JSON_HEADER_END = f"({' | '.join(literal(kind + HARMONY_MESSAGE) for kind in _CONTENT_TYPES)})"


class HarmonyFormat(ToolFormat):
    """<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}, or with the recipient first."""

    family = "Harmony"
    markers = HARMONY_MARKERS
    opening_marker = NEXT_MESSAGE
    max_turns = 4096
    call_syntax = CallSyntax("function", literal(HARMONY_END + NEXT_MESSAGE))

    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        return read_harmony(reply, None)

    def header_grammar(self, name: str) -> str:
        channel, recipient = f"{HARMONY_CHANNEL}commentary", f" to={FUNCTIONS}{name}"
        return f"({literal(channel + recipient)} | {literal(recipient + channel)}) {JSON_HEADER_END}"

    def adapt(self, conversation: Conversation, traits: TemplateTraits) -> MessagesAndTools:
        messages, tools = super().adapt(conversation, traits)
        return messages, [tool | {"function": _with_text_defaults(tool["function"])} for tool in tools]

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        return list(map(_with_thinking, _pair_calls(list(map(with_text_as_reasoning, messages)))))


def _pair_calls(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """The template writes only a message's first call, and names each result after the call just before it."""
    paired, waiting = [], deque(messages)
    while waiting:
        message = waiting.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            paired.append(message)
            continue
        turns = [[message | {"tool_calls": calls[:1]}]]
        turns += ([{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls[1:])
        unanswered: dict[str, deque[int]] = {}  # by id, which some clients repeat
        for index, call in enumerate(calls):
            unanswered.setdefault(call["id"], deque()).append(index)
        num_results = 0
        while waiting and waiting[0]["role"] == "tool":
            places = unanswered.get(waiting[0].get("tool_call_id", ""))
            turns[places.popleft() if places else min(num_results, len(calls) - 1)].append(waiting.popleft())
            num_results += 1
        paired += (each for turn in turns for each in turn)
    return paired


def _with_thinking(message: TemplateMessage) -> TemplateMessage:
    reasoning = message.get("reasoning_content")
    return message | {"thinking": reasoning} if reasoning else message


def _with_text_defaults(function: dict[str, Any]) -> dict[str, Any]:
    """The template fails on the default of an enum or a oneOf, unless that is a string."""

    def spell(schema: Any) -> Any:
        is_joined = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_joined and not isinstance(default := schema.get("default", ""), str):
            return schema | {"default": json.dumps(default, ensure_ascii=False)}
        return schema

    if not isinstance(fields := (function.get("parameters") or {}).get("properties"), dict):
        return function
    properties = {name: spell(schema) for name, schema in fields.items()}
    return function | {"parameters": function["parameters"] | {"properties": properties}}
