"""The items of a conversation, as a request sends them and as they are stored, and the messages that they become."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from outrider_services.gateway.chat.conversation import ChatMessage, EarlierToolCall
from outrider_services.gateway.chat.packed_reasoning import unpack_reasoning
from outrider_services.gateway.generation.fields import CACHE_HINTS, MAX_PARTS
from outrider_services.gateway.http.strict_body import StrictObject
from outrider_services.gateway.http.tagged_union import BY_TYPE, refuse_media
from outrider_services.gateway.responses.tools import CUSTOM_ARGUMENT, qualify

PART_LISTS = ("content", "summary", "output")  # the fields of items that hold parts
_TEXT_PARTS = ("input_text", "output_text", "summary_text", "reasoning_text", "text")


class ItemPart(StrictObject):
    ignored_fields: ClassVar = (*CACHE_HINTS, "annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text", "summary_text", "reasoning_text", "text"]
    text: str

    @classmethod
    def _normalise(cls, content: Any) -> Any:
        match content:
            case {"type": "refusal", "refusal": text}:
                return {"type": "output_text", "text": text}
            case {"type": str(kind)} if kind not in _TEXT_PARTS:
                refuse_media(content)
                raise PydanticCustomError("unsupported_value", "is not supported: only parts of text are")
        return content


_Parts = Annotated[
    list[ItemPart],
    Field(max_length=MAX_PARTS, fail_fast=True),
    BeforeValidator(
        lambda parts: [{"type": "text", "text": parts}] if isinstance(parts, str) else parts,
        json_schema_input_type=str | Annotated[list[ItemPart], Field(max_length=MAX_PARTS)],
    ),
]


class _Item(StrictObject):
    ignored_fields: ClassVar[tuple[str, ...]] = (
        "status",
        "provider_data",
        "internal_chat_message_metadata_passthrough",
    )

    id: str | None = None


class MessageItem(_Item):
    ignored_fields: ClassVar = (*_Item.ignored_fields, *CACHE_HINTS, "phase")
    neutral_values: ClassVar = {"tool_calls": [[]], "tool_call_id": []}  # chat's; here each is an item of its own

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        return _join(self.content) or unpack_reasoning(self.encrypted_content) or _join(self.summary)


class _CallItem(_Item):
    ignored_fields: ClassVar = (*_Item.ignored_fields, "caller", "async", "parsed_arguments")

    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = ""


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> dict[str, str]:
        return {CUSTOM_ARGUMENT: self.input}


class CallOutputItem(_Item):
    ignored_fields: ClassVar = (*_Item.ignored_fields, "caller", "name", "namespace")

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts


class ItemReference(StrictObject):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _fill_in_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


ResolvedItem: TypeAlias = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
Item: TypeAlias = Annotated[ResolvedItem | ItemReference, BY_TYPE, BeforeValidator(_fill_in_type)]


@dataclass
class _AssistantTurn:
    """The items of one reply, which a chat template takes as one message."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[EarlierToolCall] = field(default_factory=list)

    def can_take(self, item: ResolvedItem) -> bool:
        """A reply with calls goes on until their results. One without calls ends with its text."""
        return isinstance(item, _CallItem) or bool(self.calls) or not self.texts

    def add(self, item: MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem) -> None:
        if isinstance(item, ReasoningItem):
            self.thoughts.append(item.text)
        elif isinstance(item, MessageItem):
            self.texts.append(_join(item.content))
        else:
            self.calls.append(EarlierToolCall(item.call_id, qualify(item.namespace, item.name), item.arguments))

    def to_chat_message(self) -> ChatMessage:
        reasoning = "\n".join(self.thoughts) or None
        return ChatMessage("assistant", "".join(self.texts), reasoning=reasoning, tool_calls=self.calls)


def to_chat_messages(items: Iterable[ResolvedItem]) -> list[ChatMessage]:
    turns: list[ChatMessage | _AssistantTurn] = []
    for item in items:
        if isinstance(item, CallOutputItem):
            turns.append(ChatMessage("tool", _join(item.output), tool_call_id=item.call_id))
        elif isinstance(item, MessageItem) and item.role != "assistant":
            turns.append(ChatMessage("user" if item.role == "user" else "system", _join(item.content)))
        elif not isinstance(item, ReasoningItem) or item.text:
            if not (turns and isinstance(turn := turns[-1], _AssistantTurn) and turn.can_take(item)):
                turns.append(turn := _AssistantTurn())
            turn.add(item)
    return [turn if isinstance(turn, ChatMessage) else turn.to_chat_message() for turn in turns]


def _join(parts: list[ItemPart]) -> str:
    return "\n".join(part.text for part in parts)
