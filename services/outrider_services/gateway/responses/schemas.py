"""The request bodies, and the requests that they become."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from outrider.errors import RequestError
from outrider_services.gateway.chat.conversation import ChatMessage, Conversation, ReasoningEffort
from outrider_services.gateway.generation.field_tables import NEUTRAL_OUTSIDE_CHAT
from outrider_services.gateway.generation.fields import (
    CACHE_HINTS,
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Int64,
    SamplingBody,
    Stop,
    TemplateVariables,
    limit_arguments,
    limit_parts,
)
from outrider_services.gateway.generation.requests import ChatRequest, ToolChoice
from outrider_services.gateway.http.strict_body import StrictObject
from outrider_services.gateway.responses.items import PART_LISTS, FunctionCallItem, Item, ResolvedItem, to_chat_messages
from outrider_services.gateway.responses.tools import (
    AllowedToolsChoice,
    CallTarget,
    ChosenTool,
    Tool,
    limit_tools,
    list_functions,
    qualify,
)

_Items = Annotated[list[Item], Field(max_length=MAX_PARTS, fail_fast=True)]
_Metadata = Annotated[dict[str, Any], Field(max_length=64)]
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
_ECHOED_OBJECTS = {"reasoning", "text", "tool_choice", "tools"}
_Summary = Literal["auto", "concise", "detailed", "none"]
_ChosenTools = Annotated[ChosenTool | AllowedToolsChoice, Field(discriminator="type")]


class ReasoningOptions(StrictObject):
    neutral_values: ClassVar = {"mode": ["standard"], "experimental": [{}]}
    ignored_fields: ClassVar = ("context",)  # the chat template decides which earlier reasoning the model sees

    effort: ReasoningEffort | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None  # the older name


class TextFormat(StrictObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None  # the schema is enforced either way

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise PydanticCustomError("invalid_value", 'needs schema if its type is "json_schema", and only then')
        return self


class TextOptions(StrictObject):
    ignored_fields: ClassVar = ("verbosity",)

    format: TextFormat = TextFormat()


class ResponseBody(SamplingBody):
    neutral_values: ClassVar = {
        **NEUTRAL_OUTSIDE_CHAT,
        "background": [False],
        "truncation": ["disabled"],
        "context_management": [[]],
        **{name: [] for name in ("prompt", "max_tool_calls")},
    }
    ignored_fields: ClassVar = (
        *CACHE_HINTS,
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "service_tier", "stream_options"),
        *("user", "safety_identifier", "client_metadata", "request_id"),
    )

    input: _Items = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field([])
    tool_choice: Literal["none", "auto", "required"] | _ChosenTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Annotated[list[str], Field(max_length=64)] = Field([])
    max_output_tokens: Annotated[Int64, Field(ge=1)] | None = None
    stop: Stop | None = None
    chat_template_kwargs: TemplateVariables = Field({})
    metadata: _Metadata = Field({})
    stream: bool = False

    @field_validator("input", mode="before", json_schema_input_type=str | _Items)
    @classmethod
    def _count_parts_first(cls, items: Any) -> Any:
        if isinstance(items, str):
            return [{"role": "user", "content": items}]
        return limit_parts(items, *PART_LISTS)

    @field_validator("input")
    @classmethod
    def _limit_argument_size(cls, items: list[Item]) -> list[Item]:
        limit_arguments(item.arguments for item in items if isinstance(item, FunctionCallItem))
        return items

    @field_validator("tools", mode="before")
    @classmethod
    def _count_tools_first(cls, tools: Any) -> Any:
        return limit_tools(tools)

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _explain_choice(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValidationError:
            message = 'must be "none", "auto", "required", or an object that names functions or custom tools'
            raise PydanticCustomError("invalid_value", message) from None

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, names: list[str]) -> list[str]:
        """The other names ask for details of items that this server never makes."""
        if "message.output_text.logprobs" in names:
            raise PydanticCustomError("unsupported_value", "cannot have logprobs here; /v1/chat/completions has them")
        return names

    @property
    def wants_summary(self) -> bool:
        return (self.reasoning.summary or self.reasoning.generate_summary or "none") != "none"

    def call_targets(self) -> dict[str, CallTarget]:
        return {function.name: target for function, target in list_functions(self.tools)}

    def echo(self) -> dict[str, Any]:
        """Returns the fields that a response repeats."""
        objects = self.model_dump(include=_ECHOED_OBJECTS, by_alias=True, exclude_none=True)
        return self.model_dump(include=_ECHOED) | objects

    def to_request(self, items: Sequence[ResolvedItem]) -> ChatRequest:
        """`items` are the whole conversation: the earlier response's, and then `input` without references."""
        options = self.given_sampling_options()
        if self.max_output_tokens:
            options["max_tokens"] = self.max_output_tokens
        output = self.text.format
        return ChatRequest(
            conversation=self._to_conversation(items),
            tool_choice=self._to_tool_choice(),
            sampling_options=options.copy,
            response_format={"type": "object"} if output.type == "json_object" else output.schema_,
            format_param="text.format",
            fits_context=True,
            stream=self.stream,
        )

    def _to_conversation(self, items: Sequence[ResolvedItem]) -> Conversation:
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []
        messages += to_chat_messages(items)
        if not messages:
            raise RequestError("input is required", "input", "missing_required_parameter")
        if len(messages) > MAX_MESSAGES:
            raise RequestError(f"input makes a conversation of more than {MAX_MESSAGES} messages", "input")
        tools = [] if self.tool_choice == "none" else [function for function, _ in list_functions(self.tools)]
        return Conversation(messages, tools, self.chat_template_kwargs, reasoning_effort=self.reasoning.effort)

    def _to_tool_choice(self) -> ToolChoice:
        if isinstance(choice := self.tool_choice, ChosenTool):
            return ToolChoice(must_call=True, may_call_several=False, name=qualify(choice.namespace, choice.name))
        if not isinstance(choice, AllowedToolsChoice):
            return ToolChoice(must_call=choice == "required", may_call_several=self.parallel_tool_calls)
        allowed = {qualify(tool.namespace, tool.name) for tool in choice.tools}
        return ToolChoice(must_call=choice.mode == "required", may_call_several=self.parallel_tool_calls, among=allowed)
