"""How chat and completions each spell a choice and its logprobs. One writer follows one choice from its start."""

import codecs
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from outrider.outputs import Output, TokenLogprob
from outrider.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class ChoiceWriter(Protocol):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, tokenizer: Tokenizer) -> None: ...

    def whole(self, output: Output) -> dict[str, Any]: ...

    def delta(self, output: Output) -> dict[str, Any]: ...

    def logprobs(self, positions: Sequence[TokenLogprob]) -> dict[str, Any]: ...


class ChatChoice:
    id_prefix: ClassVar = "chatcmpl"
    reply_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._role_sent = False

    def whole(self, output: Output) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": output.text, "refusal": None}}

    def delta(self, output: Output) -> dict[str, Any]:
        # The role rides on the first text: benchmarks take any earlier chunk for the first token.
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {"delta": role | {"content": output.text}}

    def logprobs(self, positions: Sequence[TokenLogprob]) -> dict[str, Any]:
        content = [
            self._entry(position.token_id, position.logprob)
            | {"top_logprobs": [self._entry(token, logprob) for token, logprob in position.top]}
            for position in positions
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.token_bytes(token)
        return {"token": _spell(piece), "logprob": _finite(logprob), "bytes": list(piece)}


class CompletionChoice:
    id_prefix: ClassVar = "cmpl"
    reply_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._num_characters = 0

    def whole(self, output: Output) -> dict[str, Any]:
        return {"text": output.text}

    delta = whole

    def logprobs(self, positions: Sequence[TokenLogprob]) -> dict[str, Any]:
        return {
            "tokens": [self._name(position.token_id) for position in positions],
            "token_logprobs": [_finite(position.logprob) for position in positions],
            "top_logprobs": [self._alternatives(position) for position in positions],
            "text_offset": [self._advance(position.token_id) for position in positions],
        }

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
        # Control tokens decode to nothing. So does a lone leading space in some tokenizers, hence the pair.
        if self._tokenizer.decode([token, token]):
            self._num_characters += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return offset


def _spell(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB  # NaN fails the comparison too
