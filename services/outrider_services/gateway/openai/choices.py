"""How chat and completions each spell a choice and its logprobs. One writer follows one choice from its start."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from outrider.outputs import Output, TokenLogprob
from outrider.text.detokenizer import Detokenizer
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.markup import OutputFormat
from outrider_services.gateway.chat.parser import Delta, MessageParser

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class ChoiceWriter(Protocol):
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def whole(self, output: Output) -> dict[str, Any]: ...

    def delta(self, output: Output) -> dict[str, Any] | None:
        """None if there is nothing to send yet."""

    def logprobs(self, output: Output) -> dict[str, Any]: ...


class ChatChoice:
    reply_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, markup: OutputFormat) -> None:
        self._tokenizer = tokenizer
        self._parser = MessageParser(markup)
        self._may_call = markup.tool_format is not None
        self._role_sent = False

    def whole(self, output: Output) -> dict[str, Any]:
        parts = self._parser.feed(output.text, is_last=True)
        for call in parts.calls:
            del call["index"]
        message = {"role": "assistant", "content": None, "refusal": None} | self._spell_message(parts, output)
        return {"message": message, "finish_reason": self._finish_reason(output)}

    def delta(self, output: Output) -> dict[str, Any] | None:
        parts = self._parser.feed(output.text, is_last=output.finish_reason is not None)
        if parts == Delta() and not (output.logprobs or output.finish_reason):
            return None
        # The role rides on the first text: benchmarks take any earlier chunk for the first token.
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {"delta": role | self._spell_message(parts, output), "finish_reason": self._finish_reason(output)}

    def logprobs(self, output: Output) -> dict[str, Any]:
        content = [
            self._entry(position.token_id, position.logprob)
            | {"top_logprobs": [self._entry(token, logprob) for token, logprob in position.top]}
            for position in output.logprobs
        ]
        return {"content": content, "refusal": None}

    def _spell_message(self, parts: Delta, output: Output) -> dict[str, Any]:
        """A message of calls alone has no content, not an empty one."""
        fields = {"content": parts.content, "reasoning_content": parts.reasoning, "tool_calls": parts.calls}
        is_text = not self._may_call or (output.finish_reason and not self._parser.num_calls)
        return {name: value for name, value in fields.items() if value or (name == "content" and is_text)}

    def _finish_reason(self, output: Output) -> str | None:
        return "tool_calls" if output.finish_reason == "stop" and self._parser.num_calls else output.finish_reason

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.token_bytes(token)
        return {"token": _spell(piece), "logprob": _finite(logprob), "bytes": list(piece)}


@dataclass(frozen=True)
class Echo:
    text: str
    first_token: int  # which has no logprob


class CompletionChoice:
    reply_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"

    def __init__(self, tokenizer: Tokenizer, echo: Echo | None, detokenizer: Detokenizer) -> None:
        self._tokenizer = tokenizer
        self._unscored_echo = echo
        self._unsent_text = echo.text if echo else ""
        self._detokenizer = detokenizer
        self._num_characters = len(self._unsent_text)

    def whole(self, output: Output) -> dict[str, Any]:
        text, self._unsent_text = self._unsent_text + output.text, ""
        return {"text": text, "finish_reason": output.finish_reason}

    def delta(self, output: Output) -> dict[str, Any] | None:
        choice = self.whole(output)
        return choice if choice["text"] or output.logprobs or output.finish_reason else None

    def logprobs(self, output: Output) -> dict[str, Any]:
        echo, self._unscored_echo = self._unscored_echo, None
        first = [echo.first_token] if echo else []
        prompt = [*first, *(position.token_id for position in output.prompt_logprobs)]
        positions = [*output.prompt_logprobs, *output.logprobs]
        return {
            "tokens": [self._name(token) for token in (*first, *(position.token_id for position in positions))],
            "token_logprobs": [None] * len(first) + [_finite(position.logprob) for position in positions],
            "top_logprobs": [None] * len(first) + [self._alternatives(position) for position in positions],
            "text_offset": [
                *(self._locate(prompt, echo.text) if echo else ()),
                *(self._advance(position.token_id) for position in output.logprobs),
            ],
        }

    def _locate(self, prompt: Sequence[int], text: str) -> Iterator[int]:
        """Offsets in an echoed text, which lacks any start token or leading space that the tokenizer added."""
        offset, decoder = 0, codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in prompt:
            yield offset
            piece = decoder.decode(self._tokenizer.token_bytes(token))
            offset += next((len(part) for part in (piece, piece[1:]) if text.startswith(part, offset)), 0)

    def _alternatives(self, position: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and, as at OpenAI, always the chosen one."""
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

    def _advance(self, token: int) -> int:
        """The offset in the choice's text of the character in which the token starts."""
        offset = self._num_characters
        self._num_characters += len(self._detokenizer.push(token))
        return offset


def _spell(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB  # NaN fails the comparison too
