"""How a model marks tool calls and reasoning. Its chat template tells."""

import re
from dataclasses import dataclass
from enum import Enum, auto

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class ToolFormat(Enum):
    HERMES = auto()  # <tool_call>{"name": ..., "arguments": ...}</tool_call>, as in Qwen too
    LLAMA = auto()  # a reply that is {"name": ..., "parameters": ...}
    PROMPTED = auto()  # the template knows no tools, so the model is asked for Hermes' format


class Reasoning(Enum):
    NONE = auto()
    POSSIBLE = auto()
    BEGUN = auto()  # by the prompt


@dataclass(frozen=True)
class Markup:
    """What one reply may hold."""

    reasoning: Reasoning = Reasoning.NONE
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()


def find_tool_format(template: str) -> ToolFormat | None:
    """None for a format that cannot be read."""
    if not re.search(r"\btools\b", template):
        return ToolFormat.PROMPTED
    if CALL_OPEN in template and "<function=" not in template:
        return ToolFormat.HERMES
    return ToolFormat.LLAMA if "ipython" in template else None


def find_reasoning(template: str, prompt_end: str) -> Reasoning:
    if prompt_end.rstrip().endswith(THINK_OPEN):
        return Reasoning.BEGUN
    is_closed = prompt_end.rstrip().endswith(THINK_CLOSE)
    return Reasoning.POSSIBLE if THINK_CLOSE in template and not is_closed else Reasoning.NONE
