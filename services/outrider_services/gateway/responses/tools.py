"""A request's tools. The model sees each as a function, also a custom tool and one inside a namespace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from outrider_services.gateway.chat.conversation import NO_PARAMETERS, ToolDefinition
from outrider_services.gateway.generation.fields import CACHE_HINTS, MAX_TOOLS, ToolName
from outrider_services.gateway.http.strict_body import StrictObject, leave_out
from outrider_services.gateway.http.tagged_union import BY_TYPE

CUSTOM_ARGUMENT = "input"  # the one argument of a custom tool's function


class _CallableTool(StrictObject):
    # Every tool is in the prompt from the start.
    ignored_fields: ClassVar = (*CACHE_HINTS, "defer_loading", "output_schema", "async")
    neutral_values: ClassVar = {"allowed_callers": [["direct"], ["direct", "programmatic"], ["programmatic", "direct"]]}

    name: ToolName
    description: str | None = None


class FunctionTool(_CallableTool):
    neutral_values: ClassVar = _CallableTool.neutral_values | {"function": []}  # chat's nesting

    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def to_definition(self, name: str, description: str | None) -> ToolDefinition:
        return ToolDefinition.of_function(name, description, self.parameters, self.strict)


class CustomFormat(StrictObject):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(_CallableTool):
    type: Literal["custom"]
    format: CustomFormat | None = None

    @model_validator(mode="after")
    def _report_grammar(self, info: ValidationInfo) -> Self:
        if self.format and self.format.definition:
            leave_out(info, "format", "has a grammar, which is shown to the model but cannot be enforced")
        return self

    def to_definition(self, name: str, description: str | None) -> ToolDefinition:
        text = {"type": "string"}
        if self.format and self.format.definition:
            text["description"] = f"It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = NO_PARAMETERS | {"properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return ToolDefinition.of_function(name, description, parameters, None)


class WebSearchTool(StrictObject):
    """Codex offers it in every request. The model is not told of it, and so never calls it."""

    type: Literal["web_search", "web_search_preview"]

    @classmethod
    def _normalise(cls, content: Any) -> Any:
        return {"type": content["type"]}

    @model_validator(mode="after")
    def _report(self, info: ValidationInfo) -> Self:
        leave_out(info, self.type, "is a hosted tool, which this server cannot run")
        return self


_InnerTool: TypeAlias = Annotated[FunctionTool | CustomTool, BY_TYPE]


class NamespaceTool(StrictObject):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[_InnerTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


Tool: TypeAlias = Annotated[FunctionTool | CustomTool | NamespaceTool | WebSearchTool, BY_TYPE]


class ChosenTool(StrictObject):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedToolsChoice(StrictObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


@dataclass(frozen=True)
class CallTarget:
    """How a call to one of the model's functions is reported."""

    name: str
    namespace: str | None
    is_custom: bool


def qualify(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def limit_tools(tools: Any) -> Any:
    """Counts the tools inside namespaces too. Call it before they are validated."""
    inner = (tool.get("tools") for tool in tools if isinstance(tool, dict)) if isinstance(tools, list) else ()
    if sum(len(each) if isinstance(each, list) else 1 for each in inner) > MAX_TOOLS:
        raise PydanticCustomError("invalid_value", f"may hold at most {MAX_TOOLS} tools in all")
    return tools


def list_functions(tools: Sequence[Tool]) -> Iterator[tuple[ToolDefinition, CallTarget]]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for index, inner in enumerate(tool.tools):
                yield _as_function(inner, tool.name, "" if index else tool.description)  # which is shown once
        elif not isinstance(tool, WebSearchTool):
            yield _as_function(tool, None, "")


def _as_function(tool: _InnerTool, namespace: str | None, preface: str) -> tuple[ToolDefinition, CallTarget]:
    description = f"{preface}\n{tool.description or ''}".rstrip() if preface else tool.description
    definition = tool.to_definition(qualify(namespace, tool.name), description)
    return definition, CallTarget(tool.name, namespace, isinstance(tool, CustomTool))
