"""What a tool-call format must provide."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from outrider.reply_format import MARKERS
from outrider.sampling.grammar.arguments.xml_values import ArgumentTypes
from outrider.sampling.grammar.lark import json_value, literal
from outrider.text.template_marks import match_any
from outrider_services.gateway.chat.conversation import Conversation, TemplateMessage, ToolDefinition
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.template_traits import TemplateTraits

_MARKER = match_any(MARKERS)
MessagesAndTools: TypeAlias = tuple[list[TemplateMessage], list[dict[str, Any]]]


@dataclass(frozen=True)
class CallSyntax:
    """Lark expressions. After the first opening marker, a reply's calls are `before call (separator call)* after`."""

    call: str  # it uses the rule `function`: a tool's header and then its arguments
    separator: str
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class ToolFormat(ABC):
    """A format holds no state, since requests share it and it is pickled with them."""

    family: ClassVar[str]  # its name in notices
    markers: ClassVar[tuple[str, ...]]  # all that it uses; they stay in the text even if they are special tokens
    opening_marker: ClassVar[str]  # what comes before the first call, or "" if a call is the whole reply
    other_openings: ClassVar[tuple[str, ...]] = ()  # that some models write in its place
    bare_opening: ClassVar[str] = ""  # a pattern for the start of a reply that is read as calls without any marker
    short_opening: ClassVar[str] = ""  # the end of the opening marker and `before`, with which a call may begin too
    ends_reasoning: ClassVar[bool] = False  # whether a call may begin before the reasoning is closed
    max_turns: ClassVar[int | None] = None  # messages and calls, if the template's time grows with their square
    call_syntax: ClassVar[CallSyntax]

    @abstractmethod
    def read_calls(self, reply: ReplyReader) -> Reader[None]:
        """Reads on from the end of the reasoning, until no further call can come. The rest is content."""

    def read_reasoning(self, reply: ReplyReader, closing: str) -> Reader[None]:
        """Reads on from the start of the reasoning, up to and including its closing marker."""
        yield from reply.scanner.copy_until(closing, reply.add_reasoning)

    def header_grammar(self, name: str) -> str:
        """Returns the Lark expression for a call to this tool, up to its arguments."""
        return literal(f'{{"name": "{name}", "arguments": ')

    def arguments_grammar(self, schema: dict[str, Any], *, lenient: bool, name: str) -> str:
        return json_value(schema, lenient=lenient, name=name)

    def find_argument_types(self, tools: Sequence[ToolDefinition]) -> Mapping[str, ArgumentTypes]:
        """Returns them by tool, for a format whose values do not show their types."""
        return {}

    @staticmethod
    def new_call_id() -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    def adapt(self, conversation: Conversation, traits: TemplateTraits) -> MessagesAndTools:
        """Returns the conversation with its tools, calls and results in a form that the template accepts."""
        messages = self.adapt_messages([message.for_template() for message in conversation.messages], traits)
        tools = [_complete_tool(tool.for_template, traits) for tool in conversation.tools]
        return messages, tools

    def adapt_messages(self, messages: list[TemplateMessage], traits: TemplateTraits) -> list[TemplateMessage]:
        return messages


def with_object_arguments(message: TemplateMessage) -> TemplateMessage:
    """A template that writes arguments one by one fails on those of a call that was cut short, which are text."""
    for call in message.get("tool_calls", ()):
        if not isinstance(arguments := call["function"]["arguments"], dict):
            call["function"]["arguments"] = {"INVALID_JSON": arguments}
    return message


def with_calls_as_content(message: TemplateMessage, calls: Iterable[str]) -> TemplateMessage:
    """For a template that takes tools, but expects earlier calls in the text, as the model wrote them."""
    text = "\n".join(filter(None, [message["content"], *calls]))
    return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": text}


def with_text_as_reasoning(message: TemplateMessage) -> TemplateMessage:
    """For a template that has no place for text before a call, other than the reasoning."""
    if not (message.get("tool_calls") and message["content"]):
        return message
    reasoning = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
    return message | {"content": "", "reasoning_content": reasoning}


def as_json_text(content: object) -> str:
    """A marker in it is escaped, since in the assistant's text it would become the model's own token."""
    text = json.dumps(content, ensure_ascii=False)
    return _MARKER.sub(lambda found: f"\\u{ord(found[0][0]):04x}{found[0][1:]}", text)


def _complete_tool(tool: dict[str, Any], traits: TemplateTraits) -> dict[str, Any]:
    """Hermes' template writes a Python signature for each tool, and fails on a missing field or a null type."""
    function = dict(tool["function"])
    if not traits.takes_bare_tools:
        function["description"] = function.get("description") or ""
        function.setdefault("parameters", {"type": "object", "properties": {}})
    if not traits.takes_null_types and isinstance(fields := function.get("parameters", {}).get("properties"), dict):
        properties = {name: _without_null_type(schema) for name, schema in fields.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _without_null_type(schema: Any) -> Any:
    """Returns an equivalent schema, with `anyOf` in place of a type that is or lists null."""
    if not isinstance(schema, dict):
        return schema
    if "additionalProperties" in schema:
        schema = schema | {"additionalProperties": _without_null_type(schema["additionalProperties"])}
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
    if "null" not in kinds:
        return schema
    return {"anyOf": [{"type": kind} for kind in kinds]} | {key: part for key, part in schema.items() if key != "type"}
