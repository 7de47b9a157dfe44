"""A conversation in no API's format, and the form in which a chat template takes it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from pydantic_core import from_json

from outrider.sampling.grammar.arguments.xml_values import ArgumentTypes
from outrider.text.chat_prompt import NEW_REPLY, PromptEnding

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
TemplateMessage: TypeAlias = dict[str, Any]  # as transformers passes it to a chat template
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class EarlierToolCall:
    """A call that the assistant made in an earlier turn."""

    id: str
    name: str
    arguments: str | dict[str, Any]  # JSON text, or the parsed object

    def for_template(self) -> dict[str, Any]:
        """Templates expect the arguments as an object. Those of a call that was cut short stay text."""
        arguments = self.arguments
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments or "{}", allow_inf_nan=False, cache_strings=False)
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


@dataclass(frozen=True)
class ChatMessage:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[EarlierToolCall] = ()
    tool_call_id: str | None = None  # the call whose result a tool message holds

    def for_template(self) -> TemplateMessage:
        optional = {"name": self.name, "reasoning_content": self.reasoning, "tool_call_id": self.tool_call_id}
        message: TemplateMessage = {name: value for name, value in optional.items() if value is not None}
        message |= {"role": self.role, "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str | None
    parameters: dict[str, Any]  # a JSON schema
    strict: bool  # whether the arguments must follow that schema
    # {"type": "function", "function": {...}}. Templates print it as JSON, so its keys and their order are the client's.
    for_template: dict[str, Any]

    @classmethod
    def of_function(
        cls, name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
    ) -> Self:
        """The keys are in the order in which chat's clients send them, so that every API gives the same prompt."""
        fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
        for_template = {
            "type": "function",
            "function": {key: value for key, value in fields.items() if value is not None},
        }
        return cls(name, description, NO_PARAMETERS if parameters is None else parameters, bool(strict), for_template)

    def describe(self) -> dict[str, Any]:
        """It is the same whichever client sent the tool, since prompts are routed to a domain by their wording."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Conversation:
    """Everything that goes into a chat's prompt."""

    messages: Sequence[ChatMessage]
    tools: Sequence[ToolDefinition] = ()
    template_variables: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None  # None leaves it to the template
    add_generation_prompt: bool = True  # whether the prompt ends by opening the assistant's turn
    continue_final_message: bool = False  # the last message is left open. It overrides `add_generation_prompt`.
    add_start_token: bool = False  # the tokenizer's, unless the template writes it


@dataclass(frozen=True)
class TemplateInput:
    """A conversation, adapted to what one chat template accepts."""

    messages: list[TemplateMessage]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    ending: PromptEnding = NEW_REPLY
    add_start_token: bool = False
    banned_token: int | None = None  # it would open the reasoning, which the request has switched off
    argument_types: Mapping[str, ArgumentTypes] = field(default_factory=dict)  # by tool, if the parser needs them


def is_call_or_result(message: TemplateMessage) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
