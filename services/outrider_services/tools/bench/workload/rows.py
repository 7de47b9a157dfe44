"""One request of a workload, from any of the shapes in which people keep them."""

import json
from dataclasses import dataclass
from typing import Any

# Rows taken from a request log carry these, but the run decides them.
_IGNORED_FIELDS = ("model", "stream", "stream_options", "cache_salt", "cache_prompt", "store")
_SHAREGPT_KEYS = ("conversations", "conversation")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
}
_TOOL_SPEAKERS = ("function_call", "function", "observation", "tool")


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    category: str | None
    fields: dict[str, Any]
    may_store: bool = True  # False if its client said `store: false`

    @property
    def is_chat(self) -> bool:
        return "messages" in self.fields

    @property
    def ends_in_answer(self) -> bool:
        return len(messages := self.fields.get("messages", [])) > 1 and messages[-1]["role"] == "assistant"

    @property
    def template_fields(self) -> dict[str, Any]:
        """What goes into a chat's prompt beside its messages. Data sets also keep tools in forms that no API takes."""
        if not self.is_chat:
            return {}
        listed = tools if isinstance(tools := self.fields.get("tools"), list) else []
        found = {
            "tools": [tool for tool in listed if isinstance(tool, dict) and "function" in tool],
            "chat_template_kwargs": self.fields.get("chat_template_kwargs"),
        }
        return {name: value for name, value in found.items() if value}

    @property
    def num_replies(self) -> object:
        return self.fields.get("n", 1)


def parse_row(line: int, value: Any) -> Row | None:
    """Returns None for a ShareGPT conversation with no prompt, as published sets have. Raises ValueError."""
    if isinstance(value, str) and value:
        value = {"messages": [{"role": "user", "content": value}]}
    if not isinstance(value, dict):
        raise ValueError('expected an object such as {"messages": [...]}; write one object a line')
    category = value.pop("category", None)
    if "body" in value and not value.keys() & {"messages", "prompt"}:
        value = _unwrap_batch_request(value)
    fields = {key: item for key, item in value.items() if item is not None and key not in _IGNORED_FIELDS}
    if (turns := _find_sharegpt_turns(fields)) is not None:
        if not (messages := _convert_sharegpt(turns, fields.get("system"))):
            return None
        fields = {"messages": messages}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    _check_request(fields)
    if "max_tokens" in fields:
        # pandas writes a column with gaps as floats.
        fields["max_tokens"] = int(fields["max_tokens"])
    return Row(line, None if category is None else str(category), fields, value.get("store") is not False)


def _unwrap_batch_request(value: dict[str, Any]) -> dict[str, Any]:
    if not str(url := value.get("url") or "/completions").rstrip("/ ").endswith("/completions"):
        raise ValueError(f"a batch request must be for /v1/chat/completions or /v1/completions, not {_quote(url)}")
    if not isinstance(body := value["body"], dict):
        raise ValueError('the "body" of a batch request must be an object')
    return body


def _find_sharegpt_turns(fields: dict[str, Any]) -> Any:
    messages = fields.get("messages")
    if isinstance(messages, list) and messages and isinstance(messages[0], dict) and "role" not in messages[0]:
        return messages if "from" in messages[0] else None
    if "messages" in fields or "prompt" in fields:
        return None
    return next((fields[key] for key in _SHAREGPT_KEYS if key in fields), None)


def _convert_sharegpt(turns: Any, system: Any) -> list[dict[str, str]]:
    """Keeps the user's first turn to the last. A tool call ends the chat, since each set has its own form."""
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError('a conversation must be a list of objects with "from" and "value"')
    messages = []
    for turn in turns:
        speaker, content = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
        if (name := str(speaker).strip().lower()) in _TOOL_SPEAKERS or turn.get("tool_calls"):
            break
        if name not in _ROLES:
            raise ValueError(f'a turn\'s "from" must be human, gpt or system, not {_quote(speaker)}')
        if not isinstance(content, str):
            raise ValueError(f'a turn\'s "value" must be a string, not {_quote(content)}')
        messages.append({"role": _ROLES[name], "content": content})
    asked = [index for index, message in enumerate(messages) if message["role"] == "user" and message["content"]]
    if not asked:
        return []
    opening = [message for message in messages[: asked[0]] if message["role"] == "system"]
    if not opening and system and isinstance(system, str):
        opening = [{"role": "system", "content": system}]
    return opening + messages[asked[0] : asked[-1] + 1]


def _check_request(fields: dict[str, Any]) -> None:
    if ("messages" in fields) == ("prompt" in fields):
        raise ValueError(f'a row needs either "messages" or "prompt", but its fields are {_quote(list(fields))}')
    if "prompt" in fields and not (isinstance(fields["prompt"], str) and fields["prompt"]):
        raise ValueError('"prompt" must be a string that is not empty')
    if "messages" in fields:
        messages = fields["messages"]
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise ValueError('"messages" must be a list of objects with "role" and "content"')
    max_tokens = fields.get("max_tokens", 1)
    if type(max_tokens) not in (int, float) or max_tokens < 1 or max_tokens % 1:
        raise ValueError(f'"max_tokens" must be a positive whole number, not {_quote(max_tokens)}')


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and ("content" in value or "tool_calls" in value)


def _quote(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:80]}..."
