"""The messages, tools and response format inside a request body, and their conversion to a conversation's parts."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError

from outrider_services.gateway.chat.conversation import ChatMessage, EarlierToolCall, ToolDefinition
from outrider_services.gateway.http.strict_body import StrictObject
from outrider_services.gateway.openai.history import (
    ALIAS_FIELD_SCHEMAS,
    ALIAS_PART_SCHEMA,
    normalise_assistant,
    normalise_part,
)

MAX_PARTS = 16_384  # content parts and tool calls, in all messages together
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
# Every prefix is cached here anyway, and what one provider attached to its reply means nothing to another's model.
CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")
_IGNORED_FIELDS = (*CACHE_HINTS, "provider_specific_fields", "extra_content")
_ROLES = {"reasoning_content": "assistant", "reasoning": "assistant", "tool_calls": "assistant", "tool_call_id": "tool"}


class TextPart(StrictObject):
    ignored_fields: ClassVar = (*_IGNORED_FIELDS, "annotations", "citations", "logprobs", "id", "index", "extras")

    type: Literal["text"]
    text: str

    @classmethod
    def _normalise(cls, content: Any) -> Any:
        return normalise_part(content)


Content = Annotated[
    list[TextPart],
    Field(max_length=MAX_PARTS, fail_fast=True),
    BeforeValidator(
        lambda content: [content] if isinstance(content, str) else content,
        json_schema_input_type=str
        | list[TextPart | str | Annotated[dict[str, Any], WithJsonSchema(ALIAS_PART_SCHEMA)]],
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
        "prefix": [False],
        "partial": [False],
    }
    ignored_fields: ClassVar = (*_IGNORED_FIELDS, "annotations", "parsed", "id")
    alias_schemas: ClassVar = ALIAS_FIELD_SCHEMAS

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for the same
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @classmethod
    def _normalise(cls, content: Any) -> Any:
        is_assistant = isinstance(content, dict) and content.get("role") == "assistant"
        return normalise_assistant(content) if is_assistant else content

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise PydanticCustomError("invalid_value", "needs content")
        for name, role in _ROLES.items():
            if getattr(self, name) and self.role != role:
                context = {"name": name, "role": role}
                raise PydanticCustomError("invalid_value", "has {name}, which needs the role {role}", context)
        return self

    def to_chat_message(self) -> ChatMessage:
        calls = self.tool_calls or ()
        return ChatMessage(
            role="system" if self.role == "developer" else self.role,
            content="\n".join(part.text for part in self.content or ()),
            name=self.name,
            reasoning=self.reasoning_content,
            tool_calls=[EarlierToolCall(call.id, call.function.name, call.function.arguments) for call in calls],
            tool_call_id=self.tool_call_id,
        )


class _Verbatim(StrictObject):
    """Remembers which fields the client sent, and in what order, since templates print a tool as JSON."""

    ignored_fields: ClassVar = CACHE_HINTS
    _sent: list[str] = PrivateAttr([])

    @model_validator(mode="wrap")
    @classmethod
    def _record_field_order(cls, content: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        model = validate(content)
        if isinstance(content, dict):
            model._sent = [name for name in content if name in model.model_fields_set]
        return model

    def as_sent(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._sent}
        return {name: value.as_sent() if isinstance(value, _Verbatim) else value for name, value in values.items()}


class Function(_Verbatim):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = False


class Tool(_Verbatim):
    type: Literal["function"]
    function: Function

    def to_definition(self) -> ToolDefinition:
        function = self.function
        return ToolDefinition(function.name, function.description, function.parameters, function.strict, self.as_sent())


class FunctionName(StrictObject):
    name: str


class NamedTool(StrictObject):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(StrictObject):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # the schema is enforced either way


class ResponseFormat(StrictObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise PydanticCustomError("invalid_value", 'needs json_schema if its type is "json_schema", and only then')
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None
