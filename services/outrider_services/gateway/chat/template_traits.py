"""What a chat template accepts, found by rendering short conversations with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from outrider.errors import RequestError
from outrider.reply_format import MISTRAL_THINK
from outrider.text.tokenizer import Tokenizer

MISTRAL_ID_LENGTH = 9  # the only length of call id that Mistral's older templates accept

_USER = {"role": "user", "content": "Hi."}
_CALL_ID = "a" * MISTRAL_ID_LENGTH
_ARGUMENT = "an earlier argument"
_RESULT, _SAID = "An earlier result.", "An earlier remark."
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
    drops_results: bool  # the same for a message with the role `tool`
    writes_text_after_results: bool  # the content of a message with calls
    needs_thinking_parts: bool  # it writes earlier reasoning from the content's parts, and not from `reasoning_content`
    takes_empty_reply: bool
    takes_bare_tools: bool  # with no description or parameters
    takes_null_types: bool
    takes_any_call_id: bool
    takes_user_after_result: bool


@dataclass(frozen=True)
class TurnTraits:
    """A template takes a conversation if it accepts it and writes all of its text."""

    takes_system: bool  # one, as the first message
    takes_system_before_any_end: bool  # and not only if the last message is the user's
    takes_later_system: bool
    takes_assistant_first: bool
    takes_empty_reply: bool
    takes_call_after_text: bool  # as two messages of the assistant
    repeatable_roles: frozenset[str]  # which may have several messages in a row


class TemplateProbe:
    def __init__(self, tokenizer: Tokenizer, *, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._with_tools = with_tools

    def render(
        self, messages: Sequence[dict[str, Any]] = (_USER,), tool: dict[str, Any] | None = None, **variables: Any
    ) -> str:
        """Returns the prompt, or "" if the template rejects the conversation."""
        tools = [{"type": "function", "function": tool or _function("string")}] * self._with_tools
        try:
            return self._tokenizer.render_chat(messages, tools, **variables)
        except RequestError:
            return ""

    def find_tool_traits(self) -> TemplateTraits:
        with_call = self.render(_call_and_result(_CALL_ID, {"a": _ARGUMENT}))
        with_text = self.render(_call_and_result(_CALL_ID, content=_SAID))
        thought = {"role": "assistant", "content": "Yes.", "reasoning_content": _SAID}
        parts = {"role": "assistant", "content": [{"type": "thinking", "thinking": _SAID}]}
        return TemplateTraits(
            drops_results=bool(with_call) and _RESULT not in with_call,
            writes_text_after_results=0 <= with_text.find(_RESULT) < with_text.find(_SAID),
            needs_thinking_parts=_SAID.join(MISTRAL_THINK) in self.render([_USER, parts, _USER])
            and _SAID not in self.render([_USER, thought, _USER]),
            takes_empty_reply=self._takes_empty_reply(),
            drops_earlier_calls=bool(with_call) and _ARGUMENT not in with_call,
            writes_earlier_calls=self._probe_earlier_calls(),
            takes_bare_tools=bool(self.render(tool={"name": "f"})),
            takes_null_types=bool(self.render(tool=_function(["string", "null"]))),
            takes_any_call_id=bool(self.render(_call_and_result("call_1"))),
            takes_user_after_result=bool(self.render([*_call_and_result(_CALL_ID), _USER])),
        )

    def find_turn_traits(self) -> TurnTraits:
        repeats = {"system": "system system user", "user": "user user", "assistant": "user assistant assistant user"}
        later = ("system user assistant system user", "system user system", "system user system assistant user")
        user, call, result = _call_and_result(_CALL_ID)
        said = {"role": "assistant", "content": "Wait."}
        return TurnTraits(
            takes_system=self._takes("system user"),
            takes_system_before_any_end=self._takes("system user assistant"),
            takes_later_system=all(map(self._takes, later)),
            takes_assistant_first=self._takes("assistant user"),
            takes_empty_reply=self._takes_empty_reply(),
            takes_call_after_text=bool(self.render([user, said, call, result]))
            or not self.render([user, call, result]),
            repeatable_roles=frozenset(["tool", *(role for role, roles in repeats.items() if self._takes(roles))]),
        )

    def _takes_empty_reply(self) -> bool:
        empty, said = ([_USER, {"role": "assistant", "content": content}, _USER] for content in ("", _SAID))
        return bool(self.render(empty)) or not self.render(said)

    def _takes(self, roles: str) -> bool:
        if not self.render():  # nothing can be learned of a template that needs variables
            return True
        messages = [{"role": role, "content": f"Message {index}."} for index, role in enumerate(roles.split())]
        prompt = self.render(messages)
        return all(message["content"] in prompt for message in messages)

    def _probe_earlier_calls(self) -> WritesEarlierCalls:
        for kind, content in ((WritesEarlierCalls.ALWAYS, ""), (WritesEarlierCalls.WITHOUT_CONTENT, None)):
            if _TEXT_ARGUMENTS in self.render(_call_and_result("call_1", _TEXT_ARGUMENTS, content)):
                return kind
        return WritesEarlierCalls.NEVER


def _function(parameter_type: str | list[str]) -> dict[str, Any]:
    properties = {"a": {"type": parameter_type, "description": "A."}}
    return {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": properties}}


def _call_and_result(call_id: str, arguments: object = None, content: str | None = "") -> list[dict[str, Any]]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments or {"a": "b"}}}
    result = {"role": "tool", "tool_call_id": call_id, "content": _RESULT}
    return [_USER, {"role": "assistant", "content": content, "tool_calls": [call]}, result]
