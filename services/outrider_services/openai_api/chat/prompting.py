"""Puts a conversation's tools, calls and results in a form that the model's template can take."""

import json
from dataclasses import replace
from typing import Any

from outrider_services.openai_api.chat.markup import CALL_CLOSE, CALL_OPEN, ToolFormat
from outrider_services.openai_api.encoder import Chat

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


def adapt(chat: Chat, tool_format: ToolFormat | None) -> Chat:
    if tool_format is ToolFormat.LLAMA:
        return replace(chat, messages=[part for message in chat.messages for part in _one_call_each(message)])
    if tool_format is not ToolFormat.PROMPTED:
        return chat
    messages: list[dict[str, Any]] = []
    for before, message in zip([{"role": None}, *chat.messages], chat.messages, strict=False):
        spelled = _spell_out(message)
        if before["role"] == message["role"] == "tool":  # templates may insist that turns alternate
            spelled["content"] = f"{messages.pop()['content'].removesuffix(_AFTER_RESULTS)}\n{spelled['content']}"
        messages.append(spelled)
    if chat.tools:
        own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_as_json, chat.tools)))
        messages.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
    return replace(chat, messages=messages, tools=[])


def _one_call_each(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Llama's template refuses a message with several."""
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _spell_out(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"Result of the call: {message['content']}{_AFTER_RESULTS}"}
    calls = [f"{CALL_OPEN}\n{_as_json(call['function'])}\n{CALL_CLOSE}" for call in message.get("tool_calls", ())]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _as_json(content: object) -> str:
    return json.dumps(content, ensure_ascii=False)
