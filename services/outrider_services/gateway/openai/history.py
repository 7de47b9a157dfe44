"""Normalises the earlier turns that SDKs and agent frameworks send back, each in its own form."""

from typing import Any

from pydantic_core import PydanticCustomError

from outrider_services.gateway.http.tagged_union import refuse_media

_REASONING_TEXTS = ("reasoning_content", "reasoning", "reasoning_text")
_REASONING_LISTS = ("thinking_blocks", "reasoning_details")  # LiteLLM's and OpenRouter's
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_BLOCK_TEXTS = ("thinking", "reasoning", "text", "summary")
_TEXT_PARTS = ("text", "input_text", "output_text")
# For the OpenAPI document.
ALIAS_FIELD_SCHEMAS = {
    **{name: {"anyOf": [{"type": "string"}, {"type": "null"}]} for name in ("reasoning_text", "refusal")},
    **{name: {"anyOf": [{"type": "array", "items": {}}, {"type": "null"}]} for name in _REASONING_LISTS},
}
ALIAS_PART_SCHEMA = {
    "type": "object",
    "properties": {
        "type": {
            "enum": [*_TEXT_PARTS[1:], "refusal", *_REASONING_PARTS],
            "description": "A part as another API writes it. It is read as text, or as reasoning.",
        }
    },
    "required": ["type"],
}


def normalise_assistant(message: dict[str, Any]) -> dict[str, Any]:
    """Reasoning moves to `reasoning_content`, and a refusal to `content`. What is malformed stays, and fails later."""
    message = dict(message)
    texts = [message.pop(name) for name in _REASONING_TEXTS if isinstance(message.get(name), str)]
    if len(set(texts) - {""}) > 1:
        raise PydanticCustomError("invalid_value", "has different texts in reasoning and reasoning_content; send one")
    lists = [message.pop(name) for name in _REASONING_LISTS if isinstance(message.get(name), list)]
    if isinstance(parts := message.get("content"), list):
        lists.append([part for part in parts if _is_reasoning(part)])
        message["content"] = [part for part in parts if not _is_reasoning(part)]
    # The lists repeat the text, with signatures for other providers.
    reasoning = next(filter(None, [*texts, *map(_read_blocks, lists)]), "")
    if reasoning or texts:
        message["reasoning_content"] = message.get("reasoning_content") or reasoning
    if isinstance(message.get("refusal"), str) and not message.get("content"):
        message["content"] = message.pop("refusal")
    return message


def normalise_part(part: Any) -> Any:
    match part:
        case str():
            return {"type": "text", "text": part}
        case {"type": kind} if kind in _TEXT_PARTS:
            return part | {"type": "text"}
        case {"type": "refusal", "refusal": text, **others}:
            return others | {"type": "text", "text": text}
    refuse_media(part)
    raise PydanticCustomError("unsupported_value", 'is not supported: only parts of type "text" are')


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _read_blocks(blocks: list[Any]) -> str:
    """Returns the blocks' text. An encrypted block has none that this model could read."""
    texts = (block.get(name) for block in blocks if isinstance(block, dict) for name in _BLOCK_TEXTS)
    return "\n".join(text for text in texts if text and isinstance(text, str))
