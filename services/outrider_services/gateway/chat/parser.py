"""Splits a reply's text into reasoning, content and tool calls, with the same result wherever the text is cut.

What is not a call to a known tool stays content. The engine runs the same parser to learn where stop strings apply.
"""

from dataclasses import dataclass

from outrider.reply_format import GEMMA_THINK, HARMONY_THINK
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader
from outrider_services.gateway.chat.tool_formats.base import ToolFormat
from outrider_services.gateway.chat.tool_formats.gemma_reader import read_gemma
from outrider_services.gateway.chat.tool_formats.harmony_reader import read_harmony
from outrider_services.gateway.events import Event


class MessageParser:
    """Follows one reply from its start."""

    def __init__(self, output_format: OutputFormat) -> None:
        self.num_settled = 0
        self._format = output_format
        new_call_id = (output_format.tool_format or ToolFormat).new_call_id
        self._reply = ReplyReader(output_format.tool_names, output_format.argument_types, new_call_id)
        self._reading = self._read_message()

    @property
    def has_calls(self) -> bool:
        return self._reply.num_calls > 0

    def feed(self, text: str, *, is_last: bool) -> list[Event]:
        """Takes the next text, and returns the deltas and call starts that are now certain."""
        self._advance(text, is_last)
        return self._reply.events

    def find_answer(self, text: str, *, is_last: bool) -> list[tuple[int, str]]:
        """Takes the next text, and returns the pieces that are now known to be content, each after its offset."""
        self._advance(text, is_last)
        return self._reply.answer

    def _advance(self, text: str, is_last: bool) -> None:
        reply = self._reply
        reply.events, reply.answer = [], []
        reply.scanner.add(text, is_last=is_last)
        next(self._reading, None)
        self.num_settled = reply.num_settled

    def _read_message(self) -> Reader[None]:
        reply, mode = self._reply, self._format.reasoning
        if self._format.think_markers == HARMONY_THINK:
            channels = {ReasoningMode.BEGUN: "analysis", ReasoningMode.NONE: "final"}
            yield from read_harmony(reply, channels.get(mode))
        elif self._format.think_markers == GEMMA_THINK:
            if mode is ReasoningMode.BEGUN and not self._format.continues_text:
                yield from reply.scanner.take_space()
            yield from read_gemma(reply, is_thinking=mode is ReasoningMode.BEGUN)
        else:
            yield from self._read_reasoning()
            if self._format.tool_format:
                yield from self._format.tool_format.read_calls(reply)
            yield from reply.scanner.copy_rest(reply.add_content)

    def _read_reasoning(self) -> Reader[None]:
        scanner, mode, (opening, closing) = self._reply.scanner, self._format.reasoning, self._format.think_markers
        if mode is ReasoningMode.BEGUN or (mode is ReasoningMode.POSSIBLE and (yield from scanner.skip(opening))):
            if not self._format.continues_text:
                yield from scanner.take_space()
            if self._format.tool_format:
                yield from self._format.tool_format.read_reasoning(self._reply, closing)
            else:
                yield from scanner.copy_until(closing, self._reply.add_reasoning)
            yield from scanner.take_space()


@dataclass(frozen=True)
class ChatReplyFormat:
    """The engine's `ReplyFormat` for a chat. It is sent to the target with the sampling parameters."""

    output_format: OutputFormat

    @property
    def markers(self) -> frozenset[str]:
        return self.output_format.markers

    @property
    def continues_text(self) -> bool:
        return self.output_format.continues_text

    def answer_finder(self) -> MessageParser:
        return MessageParser(self.output_format)
