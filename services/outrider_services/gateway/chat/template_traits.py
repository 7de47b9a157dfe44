"""What a chat template accepts, found by rendering short conversations with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from outrider.errors import RequestError
from outrider.text.tokenizer import Tokenizer

MISTRAL_ID_LENGTH = 9  # the only length of call id that Mistral's older templates accept

_USER = {"role": "user", "content": "Hi."}
_SYSTEM = {"role": "system", "content": "Answer in a word."}
_ARGUMENT = "an earlier argument"
_TEXT_ARGUMENTS = '{"a": "b"}'


class WritesEarlierCalls(Enum):
    """When a template writes earlier calls whose arguments are given as text. DeepSeek's do, yet they take no tools."""

    NEVER = auto()
    ALWAYS = auto()
    WITHOUT_CONTENT = auto()  # only if the message's content is None


@dataclass(frozen=True)
class TemplateTraits:
    writes_earlier_calls: WritesEarlierCalls
    drops_earlier_calls: bool  # it accepts an assistant's `tool_calls`, and leaves them out of the prompt
    takes_system: bool
    takes_bare_tools: bool  # with no description or parameters
    takes_null_types: bool
    takes_any_call_id: bool
    takes_user_after_result: bool


def probe_template(tokenizer: Tokenizer, *, with_tools: bool) -> TemplateTraits:
    def render(messages: Sequence[dict[str, Any]], tool: dict[str, Any] | None = None) -> str:
        """Returns the prompt, or "" if the template rejects the conversation."""
        tools = [{"type": "function", "function": tool or _function("string")}] * with_tools
        try:
            return tokenizer.render_chat(messages, tools)
        except RequestError:
            return ""

    def probe_earlier_calls() -> WritesEarlierCalls:
        for kind, content in ((WritesEarlierCalls.ALWAYS, ""), (WritesEarlierCalls.WITHOUT_CONTENT, None)):
            if _TEXT_ARGUMENTS in render(_call_and_result("call_1", _TEXT_ARGUMENTS, content)):
                return kind
        return WritesEarlierCalls.NEVER

    with_call = render(_call_and_result("a" * MISTRAL_ID_LENGTH, {"a": _ARGUMENT}))
    return TemplateTraits(
        drops_earlier_calls=bool(with_call) and _ARGUMENT not in with_call,
        writes_earlier_calls=probe_earlier_calls(),
        takes_system=_SYSTEM["content"] in render([_SYSTEM, _USER]),
        takes_bare_tools=bool(render([_USER], {"name": "f"})),
        takes_null_types=bool(render([_USER], _function(["string", "null"]))),
        takes_any_call_id=bool(render(_call_and_result("call_1"))),
        takes_user_after_result=bool(render([*_call_and_result("a" * MISTRAL_ID_LENGTH), _USER])),
    )


def _function(parameter_type: str | list[str]) -> dict[str, Any]:
    properties = {"a": {"type": parameter_type, "description": "A."}}
    return {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": properties}}


def _call_and_result(call_id: str, arguments: object = None, content: str | None = "") -> list[dict[str, Any]]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments or {"a": "b"}}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Done."}
    return [_USER, {"role": "assistant", "content": content, "tool_calls": [call]}, result]
