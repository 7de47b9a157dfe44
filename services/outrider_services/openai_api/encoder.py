"""Tokenises prompts off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from outrider.errors import RequestError
from outrider.tokenizer import Tokenizer

_SLICE_CHARACTERS = 16_384


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


PromptSource = str | list[int] | Chat


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # One thread: encoding switches options on the shared tokenizer.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")

    async def encode(self, source: PromptSource, context: int) -> list[int]:
        if isinstance(source, Chat):
            text = "".join(value for message in source.messages for value in message.values())
            await self._refuse_if_far_too_long(text, context, "messages")
            return await self._run(self._tokenizer.encode_chat, source.messages)
        if isinstance(source, str):
            await self._refuse_if_far_too_long(source, context, "prompt")
            return await self._run(self._tokenizer.encode, source)
        return source

    async def _refuse_if_far_too_long(self, text: str, context: int, param: str) -> None:
        """Megabytes in one piece would hold the thread for seconds and take a gigabyte. Slices let others in between.

        Cuts add a few tokens, hence the wide margin; the engine makes the exact check.
        """
        if len(text) <= max(_SLICE_CHARACTERS, 2 * context):
            return
        num_tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            num_tokens += len(await self._run(self._tokenizer.encode, text[start : start + _SLICE_CHARACTERS]))
            if num_tokens > 2 * context:
                message = f"the context holds {context} tokens, too few for a prompt of {len(text)} characters"
                raise RequestError(message, param, "context_length_exceeded")

    async def _run(self, encode: Callable[[Any], list[int]], content: object) -> list[int]:
        return await asyncio.wrap_future(self._thread.submit(encode, content))
