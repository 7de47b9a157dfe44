"""Counts a reply's reasoning tokens. It reads the tokens, since text may be held back and so come in a later output."""

from collections.abc import Sequence

from outrider.reply_format import GEMMA_CHANNEL, GEMMA_THINK, HARMONY_CHANNEL, HARMONY_THINK
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode

_CHANNELS = {HARMONY_THINK: HARMONY_CHANNEL.encode(), GEMMA_THINK: GEMMA_CHANNEL[0].encode()}


class ReasoningCounter:
    def __init__(self, tokenizer: Tokenizer, output_format: OutputFormat) -> None:
        self.count = 0  # up to and including the token that completes the closing marker
        self._tokenizer = tokenizer
        self._mode = output_format.reasoning
        self._opening, self._closing = (marker.encode() for marker in output_format.think_markers)
        self._channel = _CHANNELS.get(output_format.think_markers)  # the token with which reasoning may begin again
        calls = output_format.tool_format
        self._call = calls.opening_marker.encode() if calls and calls.ends_reasoning else None
        self._num_uncounted = 0  # since the place where the opening marker may have begun
        self._held = b""  # it may be the start of the marker that comes next

    def read(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._mode is ReasoningMode.NONE and not self._channel:
                return
            piece = b"" if token in self._tokenizer.control_tokens else self._tokenizer.token_bytes(token)
            if piece == self._channel and self._mode is not ReasoningMode.BEGUN:
                self._mode, self._held, self._num_uncounted = ReasoningMode.POSSIBLE, b"", 0
            if piece == self._call:
                self._mode = ReasoningMode.NONE
            if self._mode is ReasoningMode.NONE:
                continue
            self._num_uncounted += 1
            self._held += piece
            if self._mode is ReasoningMode.POSSIBLE:
                self._look_for_opening()
            if self._mode is ReasoningMode.BEGUN:
                self.count, self._num_uncounted = self.count + self._num_uncounted, 0
                if self._closing in self._held:
                    self._mode = ReasoningMode.NONE
                self._held = self._held[-len(self._closing) :]

    def _look_for_opening(self) -> None:
        self._held = self._held.lstrip()
        if self._held.startswith(self._opening):
            self._mode = ReasoningMode.BEGUN
        elif not self._opening.startswith(self._held):
            self._mode = ReasoningMode.NONE
