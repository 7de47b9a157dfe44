"""The messages inside a request body, and their conversion to a conversation's."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError

from outrider_services.gateway.chat.conversation import ChatMessage, EarlierToolCall
from outrider_services.gateway.generation.fields import CACHE_HINTS, MAX_PARTS
from outrider_services.gateway.http.strict_body import StrictObject, documented
from outrider_services.gateway.openai.history import (
    ALIAS_FIELD_SCHEMAS,
    ALIAS_PART_SCHEMA,
    normalise_assistant,
    normalise_part,
)

# What one provider attached to its reply means nothing to another's model.
_IGNORED_FIELDS = (*CACHE_HINTS, "provider_specific_fields", "extra_content")
_ASSISTANTS_FIELDS = ("reasoning_content", "reasoning", "tool_calls", "function_call", "prefix", "partial")
_ROLES = dict.fromkeys(_ASSISTANTS_FIELDS, "assistant") | {"tool_call_id": "tool"}


class TextPart(StrictObject):
    ignored_fields: ClassVar = (*_IGNORED_FIELDS, "annotations", "citations", "logprobs", "id", "index", "extras")

    type: Literal["text"]
    text: str

    @classmethod
    def _normalise(cls, content: Any) -> Any:
        return normalise_part(content)


_SentPart = TextPart | str | Annotated[dict[str, Any], WithJsonSchema(ALIAS_PART_SCHEMA)]
Content = Annotated[
    list[TextPart],
    Field(max_length=MAX_PARTS, fail_fast=True),
    BeforeValidator(
        lambda content: [content] if isinstance(content, str) else content,
        json_schema_input_type=str | Annotated[list[_SentPart], Field(max_length=MAX_PARTS)],
    ),
]


class CalledFunction(StrictObject):
    ignored_fields: ClassVar = (*_IGNORED_FIELDS, "parsed_arguments")

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(StrictObject):
    ignored_fields: ClassVar = (*_IGNORED_FIELDS, "index")

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(StrictObject):
    neutral_values: ClassVar = {
        "tool_calls": [[]],
        "images": [[]],
        "refusal": [""],
        "is_error": [False],
        "tools": [[]],
        "audio": [],
    }
    ignored_fields: ClassVar = (*_IGNORED_FIELDS, "annotations", "parsed", "id")
    alias_schemas: ClassVar = ALIAS_FIELD_SCHEMAS

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for the same
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True), documented(maxItems=MAX_PARTS)] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    # On the last message, either asks for it to be continued.
    prefix: bool = False
    partial: bool = False

    @classmethod
    def _normalise(cls, content: Any) -> Any:
        is_assistant = isinstance(content, dict) and content.get("role") == "assistant"
        return normalise_assistant(content) if is_assistant else content

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.content is None and self.role not in ("assistant", "function"):
            raise PydanticCustomError("invalid_value", "needs content")
        for name, role in _ROLES.items():
            if getattr(self, name) and self.role != role:
                context = {"name": name, "role": role}
                raise PydanticCustomError("invalid_value", "has {name}, which needs the role {role}", context)
        return self

    def list_calls(self, function_call_id: str = "") -> list[EarlierToolCall]:
        calls = [(call.id, call.function) for call in self.tool_calls or ()]
        if self.function_call and not calls:  # some frameworks repeat the first call there
            calls.append((function_call_id, self.function_call))
        return [EarlierToolCall(call_id, function.name, function.arguments) for call_id, function in calls]

    def to_chat_message(self, function_call_id: str) -> ChatMessage:
        return ChatMessage(
            role="system" if self.role == "developer" else "tool" if self.role == "function" else self.role,
            content="\n".join(part.text for part in self.content or ()),
            name=self.name,
            reasoning=self.reasoning_content,
            tool_calls=self.list_calls(function_call_id),
            tool_call_id=function_call_id if self.role == "function" else self.tool_call_id,
        )


def to_chat_messages(messages: Sequence[Message]) -> list[ChatMessage]:
    """The older `function_call` has no id. It gets one from its place, which the `function` message after it shares."""
    converted, call_id = [], ""
    for index, message in enumerate(messages):
        if message.function_call:
            call_id = f"call_{index:04}"
        converted.append(message.to_chat_message(call_id))
    return converted
