"""What one chat template can take, found by trying it on short conversations."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from outrider.errors import RequestError
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.markup import MISTRAL_ID_LENGTH, ToolFormat, find_think, find_tool_format

_USER = {"role": "user", "content": "Hi."}
_SYSTEM = {"role": "system", "content": "Answer in a word."}
_TEXT_ARGUMENTS = '{"a": "b"}'


class OwnCalls(Enum):
    """When a template that takes no tools still writes earlier calls, given their arguments as text. DeepSeek's do."""

    NEVER = auto()
    ALWAYS = auto()
    WITHOUT_CONTENT = auto()  # The message's content must be None.


@dataclass(frozen=True)
class Dialect:
    tool_format: ToolFormat | None
    think: tuple[str, str] | None
    own_calls: OwnCalls
    takes_system: bool
    takes_bare_tools: bool  # with no description or parameters
    takes_null_types: bool
    takes_any_call_id: bool
    takes_user_after_result: bool


def find_dialect(tokenizer: Tokenizer, *, with_tools: bool) -> Dialect:
    """A model may have one template for requests with tools, and another for the rest."""

    def render(messages: Sequence[dict[str, Any]], tool: dict[str, Any] | None = None) -> str:
        tools = [{"type": "function", "function": tool or _function("string")}] * with_tools
        try:
            return tokenizer.render_chat(messages, tools)
        except RequestError:
            return ""

    def find_own_calls() -> OwnCalls:
        for kind, content in ((OwnCalls.ALWAYS, ""), (OwnCalls.WITHOUT_CONTENT, None)):
            if _TEXT_ARGUMENTS in render(_exchange("call_1", _TEXT_ARGUMENTS, content)):
                return kind
        return OwnCalls.NEVER

    template = tokenizer.chat_template(with_tools=with_tools)
    tool_format = find_tool_format(template)
    return Dialect(
        tool_format,
        find_think(template, tokenizer.special_markers),
        own_calls=find_own_calls() if tool_format is ToolFormat.PROMPTED else OwnCalls.NEVER,
        takes_system=_SYSTEM["content"] in render([_SYSTEM, _USER]),
        takes_bare_tools=bool(render([_USER], {"name": "f"})),
        takes_null_types=bool(render([_USER], _function(["string", "null"]))),
        takes_any_call_id=bool(render(_exchange("call_1"))),
        takes_user_after_result=bool(render([*_exchange("a" * MISTRAL_ID_LENGTH), _USER])),
    )


def _function(kind: str | list[str]) -> dict[str, Any]:
    properties = {"a": {"type": kind, "description": "A."}}
    return {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": properties}}


def _exchange(call_id: str, arguments: str | None = None, content: str | None = "") -> list[dict[str, Any]]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments or {"a": "b"}}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Done."}
    return [_USER, {"role": "assistant", "content": content, "tool_calls": [call]}, result]
