"""Writes events as a choice of a chat or a completion, with its logprobs. One writer follows one choice throughout."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

from outrider.outputs import TokenLogprob
from outrider.text.detokenizer import Detokenizer
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.events import (
    Event,
    Finish,
    Logprobs,
    PromptEcho,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    ToolCallStart,
)

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class ChoiceWriter(Protocol):
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def whole(self, events: Sequence[Event]) -> dict[str, Any]:
        """Takes all of the choice's events, and returns its fields other than `index` and `logprobs`."""

    def delta(self, events: Sequence[Event]) -> dict[str, Any] | None:
        """Returns the same fields for one chunk, or None if there is nothing to send yet."""

    def logprobs(self, logprobs: Logprobs) -> dict[str, Any]:
        """Call it after `whole` or `delta`, with the logprobs that were among those events."""


class ChatChoiceWriter:
    response_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, *, has_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._has_tools = has_tools
        self._has_calls = False
        self._is_role_sent = False

    def whole(self, events: Sequence[Event]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None}
        finish_reason = self._fill_message(message, events)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message, "finish_reason": finish_reason}

    def delta(self, events: Sequence[Event]) -> dict[str, Any]:
        # The role is sent with the first text, since benchmarks would take any earlier chunk for the first token.
        delta: dict[str, Any] = {} if self._is_role_sent else {"role": "assistant"}
        self._is_role_sent = True
        return {"delta": delta, "finish_reason": self._fill_message(delta, events)}

    def logprobs(self, logprobs: Logprobs) -> dict[str, Any]:
        content = [
            self._describe_token(position.token_id, position.logprob)
            | {"top_logprobs": [self._describe_token(token, logprob) for token, logprob in position.top]}
            for position in logprobs.generated
        ]
        return {"content": content, "refusal": None}

    def _fill_message(self, message: dict[str, Any], events: Sequence[Event]) -> str | None:
        """Adds the events' content, reasoning and calls to the message. Returns the finish reason, if they have one."""
        content: list[str] = []
        reasoning: list[str] = []
        starts: dict[int, ToolCallStart] = {}
        arguments: dict[int, list[str]] = {}
        finish_reason = None
        for event in events:
            if isinstance(event, TextDelta):
                content.append(event.text)
            elif isinstance(event, ReasoningDelta):
                reasoning.append(event.text)
            elif isinstance(event, ToolCallStart):
                starts[event.index], arguments[event.index] = event, []
                self._has_calls = True
            elif isinstance(event, ToolArgumentsDelta):
                arguments.setdefault(event.index, []).append(event.text)
            elif isinstance(event, Finish):
                finish_reason = event.reason
        # A message of calls alone has no content, not an empty one.
        if content or not self._has_tools or (finish_reason and not self._has_calls):
            message["content"] = "".join(content)
        if reasoning:
            message["reasoning_content"] = "".join(reasoning)
        if arguments:
            message["tool_calls"] = [
                _describe_call(index, starts.get(index), "".join(pieces)) for index, pieces in arguments.items()
            ]
        return finish_reason

    def _describe_token(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.token_bytes(token)
        return {"token": piece.decode(errors="backslashreplace"), "logprob": _finite(logprob), "bytes": list(piece)}


class CompletionChoiceWriter:
    response_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"

    def __init__(self, tokenizer: Tokenizer, detokenizer: Detokenizer) -> None:
        """`detokenizer` must match the engine's for this choice, since it gives each token's `text_offset`."""
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._unscored_echo: PromptEcho | None = None  # until its logprobs are written
        self._num_characters = 0

    def whole(self, events: Sequence[Event]) -> dict[str, Any]:
        text, finish_reason = "", None
        for event in events:
            if isinstance(event, TextDelta):
                text += event.text
            elif isinstance(event, PromptEcho):
                text += event.text
                self._unscored_echo, self._num_characters = event, len(event.text)
            elif isinstance(event, Finish):
                finish_reason = event.reason
        return {"text": text, "finish_reason": finish_reason}

    def delta(self, events: Sequence[Event]) -> dict[str, Any] | None:
        choice = self.whole(events)
        return choice if choice["text"] or isinstance(events[-1], Logprobs | Finish) else None

    def logprobs(self, logprobs: Logprobs) -> dict[str, Any]:
        echo, self._unscored_echo = self._unscored_echo, None
        first = [echo.first_token] if echo else []
        prompt = [*first, *(position.token_id for position in logprobs.prompt)]
        positions = [*logprobs.prompt, *logprobs.generated]
        return {
            "tokens": [self._name(token) for token in (*first, *(position.token_id for position in positions))],
            "token_logprobs": [None] * len(first) + [_finite(position.logprob) for position in positions],
            "top_logprobs": [None] * len(first) + [self._alternatives(position) for position in positions],
            "text_offset": [
                *(self._prompt_offsets(prompt, echo.text) if echo else ()),
                *(self._next_offset(position.token_id) for position in logprobs.generated),
            ],
        }

    def _prompt_offsets(self, prompt: Sequence[int], text: str) -> Iterator[int]:
        """Yields each token's offset in the echoed text, which lacks a start token or space that the tokenizer adds."""
        offset, decoder = 0, codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in prompt:
            yield offset
            piece = decoder.decode(self._tokenizer.token_bytes(token))
            offset += next((len(part) for part in (piece, piece[1:]) if text.startswith(part, offset)), 0)

    def _next_offset(self, token: int) -> int:
        """Returns the offset in the choice's text of the character in which the next generated token starts."""
        offset = self._num_characters
        self._num_characters += len(self._detokenizer.push(token))
        return offset

    def _alternatives(self, position: TokenLogprob) -> dict[str, float]:
        """Returns the likeliest tokens and, as at OpenAI, always the chosen one."""
        alternatives: dict[str, float] = {}
        for token, logprob in [*position.top, (position.token_id, position.logprob)]:
            alternatives.setdefault(self._name(token), _finite(logprob))
        return alternatives

    def _name(self, token: int) -> str:
        piece = self._tokenizer.token_bytes(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _describe_call(index: int, start: ToolCallStart | None, arguments: str) -> dict[str, Any]:
    """Only the first chunk of a call has its id and name."""
    if start is None:
        return {"index": index, "function": {"arguments": arguments}}
    function = {"name": start.name, "arguments": arguments}
    return {"index": index, "function": function, "id": start.id, "type": "function"}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB  # NaN fails the comparison too
