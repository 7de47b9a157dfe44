"""How the model marks reasoning and tool calls in one reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from outrider.reply_format import GEMMA_CHANNEL, GEMMA_THINK, HARMONY_MARKERS, HARMONY_THINK, THINK
from outrider.sampling.grammar.arguments.xml_values import ArgumentTypes
from outrider_services.gateway.chat.tool_formats.base import ToolFormat

# These models may open a channel anywhere in a reply.
_CHANNEL_MARKERS = {HARMONY_THINK: HARMONY_MARKERS, GEMMA_THINK: GEMMA_CHANNEL}


class ReasoningMode(Enum):
    NONE = auto()
    POSSIBLE = auto()  # the reply may begin with the opening marker
    BEGUN = auto()  # the prompt ends inside the reasoning


@dataclass(frozen=True)
class OutputFormat:
    reasoning: ReasoningMode = ReasoningMode.NONE
    tool_format: ToolFormat | None = None  # None if the request offers no tools
    tool_names: frozenset[str] = frozenset()
    think_markers: tuple[str, str] = THINK  # what opens and closes the reasoning
    continues_text: bool = False  # the prompt ends in the middle of a text, so the reply's leading space counts
    argument_types: Mapping[str, ArgumentTypes] = field(default_factory=dict, hash=False)  # by tool, for XML calls

    @property
    def markers(self) -> frozenset[str]:
        """Every marker that the parser needs to see in the reply's text."""
        think = () if self.reasoning is ReasoningMode.NONE else self.think_markers
        calls = self.tool_format.markers if self.tool_format else ()
        return frozenset((*_CHANNEL_MARKERS.get(self.think_markers, think), *calls))
