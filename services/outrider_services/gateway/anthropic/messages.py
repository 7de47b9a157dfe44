"""The messages and content blocks inside a request body."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from outrider_services.gateway.generation.fields import CACHE_HINTS, MAX_PARTS
from outrider_services.gateway.http.strict_body import StrictObject
from outrider_services.gateway.http.tagged_union import BY_TYPE

Effort = Literal["low", "medium", "high", "xhigh", "max"]
_LIMITS = Field(max_length=MAX_PARTS, fail_fast=True)
_ROLES = {
    "document": "user",
    "tool_result": "user",
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
}


def _or_text(block_type: Any, max_blocks: int = MAX_PARTS) -> BeforeValidator:
    """A string stands for a list of one text block."""
    return BeforeValidator(
        lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content,
        json_schema_input_type=str | Annotated[list[block_type], Field(max_length=max_blocks)],
    )


class _Block(StrictObject):
    ignored_fields: ClassVar[tuple[str, ...]] = CACHE_HINTS


class TextBlockParam(_Block):
    ignored_fields: ClassVar = (*CACHE_HINTS, "citations", "parsed_output")  # an earlier reply's

    type: Literal["text"]
    text: str


class PlainTextSource(StrictObject):
    type: Literal["text"]
    media_type: Literal["text/plain"]
    data: str


class DocumentBlockParam(_Block):
    neutral_values: ClassVar = {"citations": [{"enabled": False}, {}]}

    type: Literal["document"]
    source: Annotated[PlainTextSource, BY_TYPE]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ThinkingBlockParam(_Block):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class RedactedThinkingBlockParam(_Block):
    ignored_fields: ClassVar = (*CACHE_HINTS, "data")  # encrypted for another server

    type: Literal["redacted_thinking"]


class ToolUseBlockParam(_Block):
    neutral_values: ClassVar = {"caller": [{"type": "direct"}], "toolset_name": []}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_ResultBlock = Annotated[TextBlockParam | DocumentBlockParam, BY_TYPE]


class ToolResultBlockParam(_Block):
    neutral_values: ClassVar = {"toolset_name": []}

    type: Literal["tool_result"]
    tool_use_id: str
    # The result itself counts towards the limit on all blocks.
    content: Annotated[list[_ResultBlock], _LIMITS, _or_text(_ResultBlock, MAX_PARTS - 1)] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        """Chat templates have no place for a failure but the text."""
        has_failed = self.is_error or self.status == "failed"
        return "Error: " * has_failed + "\n".join(block.text for block in self.content)


Block = (
    TextBlockParam
    | DocumentBlockParam
    | ThinkingBlockParam
    | RedactedThinkingBlockParam
    | ToolUseBlockParam
    | ToolResultBlockParam
)
_MessageBlock = Annotated[Block, BY_TYPE]
_SystemBlock = Annotated[TextBlockParam, BY_TYPE]
SystemPrompt = Annotated[list[_SystemBlock], _LIMITS, _or_text(_SystemBlock)]


class EffortConfig(StrictObject):
    effort: Effort | None = None


class MessageParam(StrictObject):
    neutral_values: ClassVar = {"clear_at": ["never"], "tool_calls": [[]]}
    ignored_fields: ClassVar = CACHE_HINTS

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_MessageBlock], _LIMITS, _or_text(_MessageBlock)] | None = None
    clear_at: Literal["next_user_message"] | None = None
    output_config: EffortConfig | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.content is None and not self.output_config:
            raise PydanticCustomError("invalid_value", "needs content")
        needs = {name: "system" for name in ("clear_at", "output_config") if getattr(self, name)}
        needs |= {f"a {block.type} block": _ROLES.get(block.type, self.role) for block in self.content or ()}
        for name, role in needs.items():
            if role != self.role:
                context = {"name": name, "role": role}
                raise PydanticCustomError("invalid_value", "has {name}, which needs the role {role}", context)
        return self
