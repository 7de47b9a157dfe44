"""How a model marks tool calls and reasoning. Its chat template tells."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from outrider.reply_format import (
    CALL_CLOSE,
    CALL_OPEN,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALL_ID,
    MISTRAL_CALLS,
    MISTRAL_THINK,
    THINK,
)
from outrider.text.chat_prompt import read_words

MISTRAL_ID_LENGTH = 9


class ToolFormat(Enum):
    HERMES = auto()  # <tool_call>{"name": ..., "arguments": ...}</tool_call>, as in Qwen too
    LLAMA = auto()  # a reply that is {"name": ..., "parameters": ...}
    MISTRAL_LIST = auto()  # [TOOL_CALLS][{"name": ..., "arguments": ...}, ...]
    MISTRAL_NAMED = auto()  # [TOOL_CALLS]name[ARGS]{...}, once for each call
    PROMPTED = auto()  # the template knows no tools, so the model is asked for Hermes' format


MISTRAL_FORMATS = (ToolFormat.MISTRAL_LIST, ToolFormat.MISTRAL_NAMED)


class Reasoning(Enum):
    NONE = auto()
    POSSIBLE = auto()
    BEGUN = auto()  # by the prompt


@dataclass(frozen=True)
class OutputFormat:
    """What one reply may hold."""

    reasoning: Reasoning = Reasoning.NONE
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    think: tuple[str, str] = THINK  # what opens and closes the reasoning

    @property
    def markers(self) -> frozenset[str]:
        markers = set() if self.reasoning is Reasoning.NONE else set(self.think)
        if self.tool_format in MISTRAL_FORMATS:
            markers |= {MISTRAL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS}
        elif self.tool_format in (ToolFormat.HERMES, ToolFormat.PROMPTED):
            markers |= {CALL_OPEN, CALL_CLOSE}
        return frozenset(markers)


def find_tool_format(template: str) -> ToolFormat | None:
    """None for a format that cannot be read."""
    words = read_words(template)
    if "tools" not in words.variables:
        return ToolFormat.PROMPTED
    if CALL_OPEN in words.text and not any(tag in words.text for tag in ("<function=", "<arg_key>")):
        return ToolFormat.HERMES
    if MISTRAL_CALLS in words.text:
        return ToolFormat.MISTRAL_NAMED if MISTRAL_ARGUMENTS in words.text else ToolFormat.MISTRAL_LIST
    return ToolFormat.LLAMA if "ipython" in words.text else None


def find_think(template: str, special_markers: Collection[str]) -> tuple[str, str] | None:
    """The markers of a model that may reason. A fine-tune may have them in its vocabulary alone."""
    places = (template, special_markers)
    return next((pair for place in places for pair in (THINK, MISTRAL_THINK) if pair[1] in place), None)


def find_reasoning(think: tuple[str, str] | None, prompt_end: str) -> Reasoning:
    opening, closing = think or THINK
    if prompt_end.rstrip().endswith(opening):
        return Reasoning.BEGUN
    return Reasoning.POSSIBLE if think and not prompt_end.rstrip().endswith(closing) else Reasoning.NONE
