"""What a request says about reasoning, in one chat template's terms."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, get_args

from outrider.reply_format import GEMMA_THINK, HARMONY_THINK, THINK, THINK_MARKERS, is_harmony
from outrider_services.gateway.chat.conversation import ChatMessage, ReasoningEffort

_EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)  # from the lowest up
_HARMONY_EFFORTS = ("low", "medium", "high")  # Its template writes any word, but the models know only these.
_SWITCHES = ("enable_thinking", "thinking")


class ReasoningControls:
    def __init__(self, markers: tuple[str, str] | None, mentioned: Collection[str], render: Callable[..., str]) -> None:
        """`mentioned` are the names in the template's source, some of which are only its own local variables.

        `render` takes variables, and returns a short conversation's prompt, or "" if the template rejects them.
        """
        self.markers = markers
        self._switches = [
            name for name in _SWITCHES if name in mentioned and render(**{name: True}) != render(**{name: False})
        ]
        switched_on = dict.fromkeys(self._switches, True)
        efforts = _EFFORTS if "reasoning_effort" in mentioned else ()
        if markers == HARMONY_THINK:
            efforts = tuple(effort for effort in efforts if effort in _HARMONY_EFFORTS)
        prompts = {effort: render(reasoning_effort=effort, **switched_on) for effort in efforts}
        self._efforts = [effort for effort in efforts if prompts[effort]] if len(set(prompts.values())) > 1 else []
        off, on = (render(**self._variables(effort)) for effort in ("none", "minimal"))
        self._can_switch_off = off != on and not (markers and off.rstrip().endswith(markers[0]))

    def apply(self, effort: ReasoningEffort | None, given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """Returns the template's variables, of which the `given` ones win, and the text that must begin the reply."""
        is_switched = any(name in given for name in self._switches)
        if effort is None or (self._efforts and "reasoning_effort" in given) or (is_switched and effort == "none"):
            return dict(given), ""
        own = {
            name: value for name, value in self._variables(effort).items() if not (is_switched and name in _SWITCHES)
        }
        must_close = effort == "none" and not self._can_switch_off
        return {**own, **given}, self._write_block("") if must_close else ""

    def write_open_message(self, message: ChatMessage) -> str:
        """Returns an assistant's message as the model would have written it, or "" if it has no reasoning.

        Templates drop or close the reasoning of the messages that they write.
        """
        if not self.markers or message.role != "assistant":
            return ""
        opening, closing = self.markers
        if message.content.lstrip().startswith(opening):
            return message.content.lstrip()
        if message.reasoning and message.content:
            return self._write_block(message.reasoning.strip()) + message.content
        if message.reasoning or closing in message.content:
            return opening + self._line_break + (message.reasoning or message.content)
        return ""

    def _variables(self, effort: ReasoningEffort) -> dict[str, Any]:
        """A template that refuses this effort gets the next higher one that it takes, or else its highest."""
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        if self._efforts:
            higher = (taken for taken in _EFFORTS[_EFFORTS.index(effort) :] if taken in self._efforts)
            variables["reasoning_effort"] = next(higher, self._efforts[-1])
        return variables

    def _write_block(self, reasoning: str) -> str:
        if not self.markers:
            return ""
        if self.markers == GEMMA_THINK:
            return "\n".join(filter(None, [self.markers[0], reasoning, self.markers[1]]))
        return self._line_break.join([self.markers[0], reasoning, self.markers[1], "", ""])

    @property
    def _line_break(self) -> str:
        return "\n" if self.markers in (THINK, GEMMA_THINK) else ""


def find_think_markers(template: str, special_markers: Collection[str]) -> tuple[str, str] | None:
    """Returns None for a model that does not reason. A fine-tune may have the markers in its vocabulary alone."""
    if is_harmony(template):
        return HARMONY_THINK
    places = (template, special_markers)
    return next((pair for place in places for pair in THINK_MARKERS if pair[1] in place), None)
