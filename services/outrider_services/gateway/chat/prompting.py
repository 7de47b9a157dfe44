"""Puts a conversation's tools, calls and results in a form that the model's template can take.

What the template takes as it is stays untouched, so that the prompt is transformers' own.
"""

import hashlib
import json
from itertools import pairwise
from typing import Any, TypeAlias

from outrider.reply_format import CALL_CLOSE, CALL_OPEN, MARKERS
from outrider.text.chat_prompt import match_any
from outrider_services.gateway.chat.dialect import Dialect, OwnCalls
from outrider_services.gateway.chat.fields import Message, Tool
from outrider_services.gateway.chat.markup import MISTRAL_FORMATS, MISTRAL_ID_LENGTH, ToolFormat
from outrider_services.gateway.generation.encoder import Chat
from outrider_services.gateway.openai.schemas import Conversation

_Message: TypeAlias = dict[str, Any]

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
_NOBODY: _Message = {"role": None}
_MARKER = match_any(MARKERS)


def adapt(conversation: Conversation, dialect: Dialect) -> Chat:
    tools, variables = conversation.offered_tools, conversation.chat_template_kwargs
    sent = conversation.messages or []
    messages = [message.for_template() for message in sent]
    if not tools and _writes_every_call(messages, dialect.own_calls):
        return Chat([_with_text_arguments(message, dialect.own_calls) for message in sent], [], variables)
    if dialect.tool_format is ToolFormat.PROMPTED:
        messages = _spell_out(messages)
        return Chat(_add_instructions(messages, tools, dialect) if tools else messages, [], variables)
    if dialect.tool_format is ToolFormat.LLAMA:
        messages = [part for message in messages for part in _one_call_each(message)]
    if dialect.tool_format in MISTRAL_FORMATS and not dialect.takes_any_call_id:
        messages = [_shorten_ids(message) for message in messages]
    if dialect.tool_format in MISTRAL_FORMATS and not dialect.takes_user_after_result:
        messages = _alternate(messages)
    return Chat(messages, [_complete_tool(tool.for_template(), dialect) for tool in tools], variables)


def _writes_every_call(messages: list[_Message], own_calls: OwnCalls) -> bool:
    if own_calls is OwnCalls.WITHOUT_CONTENT:
        return not any("tool_calls" in message and message["content"] for message in messages)
    return own_calls is OwnCalls.ALWAYS


def _with_text_arguments(message: Message, own_calls: OwnCalls) -> _Message:
    fields = message.for_template()
    for call, sent in zip(fields.get("tool_calls", ()), message.tool_calls or (), strict=True):
        arguments = sent.function.arguments
        call["function"]["arguments"] = arguments if isinstance(arguments, str) else _as_json(arguments)
    if message.tool_calls and own_calls is OwnCalls.WITHOUT_CONTENT:
        fields["content"] = None
    return fields


def _spell_out(messages: list[_Message]) -> list[_Message]:
    """Calls and results become text. They join a neighbour of the same side, since turns may have to alternate."""
    turns: list[list[_Message]] = []
    for before, message in pairwise([_NOBODY, *messages]):
        if _side(before) == _side(message) and (_is_call_or_result(before) or _is_call_or_result(message)):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_spell_turn(turn) for turn in turns]


def _side(message: _Message) -> Any:
    return "user" if message["role"] == "tool" else message["role"]


def _is_call_or_result(message: _Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _spell_turn(turn: list[_Message]) -> _Message:
    fields: _Message = {"role": _side(turn[0])}
    parts: list[str] = []  # Each text comes after a line break, and is copied once.
    for message in turn:
        if message["role"] == "tool":
            parts += ["\n", "Result of the call: ", message["content"]]
            continue
        fields |= {name: value for name, value in message.items() if name != "tool_calls"}
        if message["content"]:
            parts += ["\n\n", message["content"]]
        for call in message.get("tool_calls", ()):
            parts += ["\n", _spell_call(call)]
    if turn[-1]["role"] == "tool":
        parts.append(_AFTER_RESULTS)
    return fields | {"content": "".join(parts[1:])}


def _spell_call(call: dict[str, Any]) -> str:
    """A marker in the arguments is escaped, since one in the assistant's text is the model's own token."""
    text = _MARKER.sub(lambda found: f"\\u{ord(found[0][0]):04x}{found[0][1:]}", _as_json(call["function"]))
    return f"{CALL_OPEN}\n{text}\n{CALL_CLOSE}"


def _add_instructions(messages: list[_Message], tools: list[Tool], dialect: Dialect) -> list[_Message]:
    own, rest = ([messages[0]["content"]], messages[1:]) if messages[0]["role"] == "system" else ([], messages)
    parts = [*own, _INSTRUCTIONS.format(tools="\n".join(map(_describe, tools)))]
    if not dialect.takes_system and rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": "\n\n".join([*parts, rest[0]["content"]])}, *rest[1:]]
    return [{"role": "system" if dialect.takes_system else "user", "content": "\n\n".join(parts)}, *rest]


def _describe(tool: Tool) -> str:
    """One spelling, whichever client sent it. A learned domain knows its prompts by their wording."""
    return _as_json({"type": tool.type, "function": tool.function.model_dump(exclude={"strict"}, exclude_none=True)})


def _one_call_each(message: _Message) -> list[_Message]:
    """Llama's template refuses a message with several."""
    if len(calls := message.get("tool_calls", ())) < 2:
        return [message]
    later = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [message | {"tool_calls": calls[:1]}, *later]


def _shorten_ids(message: _Message) -> _Message:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _shorten(call["id"])} for call in message["tool_calls"]]}
    return (
        message | {"tool_call_id": _shorten(message.get("tool_call_id", ""))} if message["role"] == "tool" else message
    )


def _shorten(call_id: str) -> str:
    """Always the same for one id, so that a result matches its call and the prompt's prefix stays cached."""
    if len(call_id) == MISTRAL_ID_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:MISTRAL_ID_LENGTH]


def _alternate(messages: list[_Message]) -> list[_Message]:
    """Mistral's older templates skip calls and results, and want user and assistant to alternate in the rest."""
    roles = [message["role"] for message in messages if not _is_call_or_result(message)]
    if all(before != role for before, role in pairwise(roles)):
        return messages
    turns: list[_Message] = []
    for before, message in pairwise([_NOBODY, *messages]):
        if before["role"] == "tool" and message["role"] == "user":
            turns.append({"role": "assistant", "content": ""})
        if before["role"] == "assistant" and "tool_calls" not in before and "tool_calls" in message:
            turns[-1] = message | {"content": "\n\n".join(filter(None, [before["content"], message["content"]]))}
        else:
            turns.append(message)
    return turns


def _complete_tool(tool: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Hermes' template writes a Python signature for each tool, and fails on what it does not expect."""
    function = dict(tool["function"])
    if not dialect.takes_bare_tools:
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    if not dialect.takes_null_types and isinstance(fields := function.get("parameters", {}).get("properties"), dict):
        properties = {name: _without_null_type(schema) for name, schema in fields.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _without_null_type(schema: Any) -> Any:
    """The same schema, with `anyOf` in place of a type that is or lists null."""
    if not isinstance(schema, dict):
        return schema
    if "additionalProperties" in schema:
        schema = schema | {"additionalProperties": _without_null_type(schema["additionalProperties"])}
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
    if "null" not in kinds:
        return schema
    return {"anyOf": [{"type": kind} for kind in kinds]} | {key: part for key, part in schema.items() if key != "type"}


def _as_json(content: object) -> str:
    return json.dumps(content, ensure_ascii=False)
