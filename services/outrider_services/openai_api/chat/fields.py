"""The objects inside a request body."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError, from_json

from outrider_services.strict_body import StrictObject

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class TextPart(StrictObject):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _require_text_type(cls, part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") != "text":
            raise PydanticCustomError("unsupported_value", 'is not supported: only parts of type "text" are')
        return part


Content = Annotated[
    list[TextPart],
    Field(fail_fast=True),
    BeforeValidator(
        lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content,
        json_schema_input_type=str | list[TextPart],
    ),
]


class CalledFunction(StrictObject):
    name: str
    arguments: str
    parsed_arguments: Any = None  # this, `index` and `parsed` come back in messages that the openai SDK has parsed

    def for_template(self) -> dict[str, Any]:
        """Templates expect the arguments as an object. Those of a call that was cut short stay text."""
        try:
            return {"name": self.name, "arguments": from_json(self.arguments or "{}", allow_inf_nan=False)}
        except ValueError:
            return {"name": self.name, "arguments": self.arguments}


class ToolCall(StrictObject):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(StrictObject):
    neutral_values: ClassVar = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    parsed: Any = None

    @model_validator(mode="after")
    def _fit_the_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise PydanticCustomError("invalid_value", "needs content")
        for name, role in (("reasoning_content", "assistant"), ("tool_calls", "assistant"), ("tool_call_id", "tool")):
            if getattr(self, name) is not None and self.role != role:
                context = {"name": name, "role": role}
                raise PydanticCustomError("invalid_value", "has {name}, which needs the role {role}", context)
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = "\n".join(part.text for part in self.content or ())
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": call.type, "function": call.function.for_template()} for call in self.tool_calls
            ]
        return message


class Function(StrictObject):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = False


class Tool(StrictObject):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        return {"type": self.type, "function": self.function.model_dump(exclude={"strict"}, exclude_none=True)}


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
    def _fit_the_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise PydanticCustomError("invalid_value", 'needs json_schema if its type is "json_schema", and only then')
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None
