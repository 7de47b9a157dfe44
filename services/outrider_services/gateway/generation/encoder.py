"""Tokenises prompts off the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from outrider.errors import RequestError
from outrider.text.long_text import WORD_END
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.conversation import TemplateInput

_SLICE_CHARACTERS = 16_384
# A tokenizer's memory grows with the characters, so a prompt of few tokens must not be megabytes long either.
_FREE_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN = 1 << 18, 16
_MAX_RUN_BYTES = 256 << 10  # of text in which no word ends, since that is tokenised in one call
_INDENT = 4  # of the JSON that templates write
_Result = TypeVar("_Result")


PromptSource = str | list[int] | TemplateInput


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # One thread: encoding switches options on the shared tokenizer.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")

    async def encode(self, source: PromptSource, max_model_len: int, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the prompt's tokens, or rejects a prompt that is estimated at over twice the context length.

        The margin is wide because the estimate runs high. The engine makes the exact check.
        """
        if isinstance(source, TemplateInput):
            values = chain.from_iterable(message.values() for message in source.messages)
            await self._reject_if_far_too_long([*values, *source.tools], max_model_len, "messages")
            await self._reject_if_far_too_long(source.variables, max_model_len, "chat_template_kwargs")
            return await self._run(
                partial(self._tokenizer.encode_chat, source.messages, source.tools, source.variables)
            )
        if isinstance(source, str):
            await self._reject_if_far_too_long(source, max_model_len, "prompt")
            return await self._run(partial(self._tokenizer.encode, source, add_special_tokens=add_special_tokens))
        if len(source) > 2 * max_model_len:
            raise _too_long(max_model_len, str(len(source)), "prompt")
        return source

    async def decode(self, tokens: list[int]) -> str:
        return await self._run(partial(self._tokenizer.decode, tokens, keep_control_tokens=True))

    async def _reject_if_far_too_long(self, content: Any, max_model_len: int, param: str) -> None:
        """It counts in slices, between which other requests get the thread: megabytes at once would take seconds."""
        free_bytes = min(max(_SLICE_CHARACTERS, 2 * max_model_len), _MAX_RUN_BYTES)
        if not content or await self._run(partial(_Slices(content).is_within, free_bytes)):
            return
        slices, num_tokens = _Slices(content), 0
        while counted := await self._run(partial(slices.count_next, self._tokenizer.encode)):
            num_tokens += counted
            if num_tokens > 2 * max_model_len:
                size = len(content) if isinstance(content, str) else f"at least {slices.num_characters}"
                raise _too_long(max_model_len, f"{size} characters", param)
        if slices.num_characters > max(_FREE_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * num_tokens):
            size = f"{slices.num_characters} characters in {num_tokens} tokens"
            limit = f"beyond {_FREE_CHARACTERS} characters, the limit is {_MAX_CHARACTERS_PER_TOKEN} for each token"
            raise RequestError(f"{param} has {size}; {limit}", param, "invalid_value")
        if slices.longest_run > _MAX_RUN_BYTES:
            message = f"{param} goes on for more than {_MAX_RUN_BYTES >> 10} KiB without the end of a word"
            raise RequestError(message, param, "invalid_value")

    async def _run(self, call: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(call))


class _Slices:
    """The text in a JSON value, a slice at a time. Joined, one emoji would make it take four bytes a character."""

    def __init__(self, content: Any) -> None:
        self.num_characters = 0  # so far, with the indentation that a template may add
        self.longest_run = self._run = 0  # in bytes, of the counted slices in which no word ends
        self._pieces = self._walk(content)

    def is_within(self, num_bytes: int) -> bool:
        for piece in self._pieces:
            num_bytes -= len(piece.encode())
            if num_bytes < 0 or self.num_characters > _FREE_CHARACTERS:
                return False
        return True

    def count_next(self, encode: Callable[[str], list[int]]) -> int:
        """Returns the number of tokens in the next slice, or 0 at the end."""
        pieces, length = [], 0
        while length < _SLICE_CHARACTERS and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            length += len(piece)
        text = "".join(pieces)
        self._run = 0 if WORD_END.search(text) else self._run + len(text.encode())
        self.longest_run = max(self.longest_run, self._run)
        return max(1, len(encode(text))) if text else 0

    def _walk(self, content: Any) -> Iterator[str]:
        stack: list[Iterator[Any]] = [iter([content])]
        done = object()
        while stack:
            if (value := next(stack[-1], done)) is done:
                stack.pop()
                continue
            if len(stack) > 2:  # inside JSON, which a template writes with its punctuation
                self.num_characters += _INDENT * (len(stack) - 2)
                yield '", "' if isinstance(value, str) else ","
            if isinstance(value, dict | list):
                stack.append(chain(value, value.values()) if isinstance(value, dict) else iter(value))
                value = " "
            text = value if isinstance(value, str) else f" {value}"
            for start in range(0, len(text) or 1, _SLICE_CHARACTERS):
                piece = text[start : start + _SLICE_CHARACTERS] or " "
                self.num_characters += len(piece)
                yield piece


def _too_long(max_model_len: int, size: str, param: str) -> RequestError:
    message = f"the context holds {max_model_len} tokens, too few for a prompt of {size}"
    return RequestError(message, param, "context_length_exceeded")
