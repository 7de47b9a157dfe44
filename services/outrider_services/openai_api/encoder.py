"""Tokenises prompts off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from outrider.errors import RequestError
from outrider.tokenizer import Tokenizer

_SLICE_CHARACTERS = 16_384
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]  # for the template


PromptSource = str | list[int] | Chat


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # One thread: encoding switches options on the shared tokenizer.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")

    async def encode(self, source: PromptSource, context: int, *, add_special_tokens: bool = True) -> list[int]:
        if isinstance(source, Chat):
            values = [*(value for message in source.messages for value in message.values()), source.tools]
            text = "".join(value if isinstance(value, str) else to_json(value).decode() for value in values)
            await self._refuse_if_far_too_long(text, context, "messages")
            await self._refuse_if_far_too_long(to_json(source.variables).decode(), context, "chat_template_kwargs")
            return await self._run(
                partial(self._tokenizer.encode_chat, source.messages, source.tools, source.variables)
            )
        if isinstance(source, str):
            await self._refuse_if_far_too_long(source, context, "prompt")
            return await self._run(partial(self._tokenizer.encode, source, add_special_tokens=add_special_tokens))
        return source

    async def decode(self, tokens: list[int]) -> str:
        return await self._run(partial(self._tokenizer.decode, tokens, keep_control_tokens=True))

    async def _refuse_if_far_too_long(self, text: str, context: int, param: str) -> None:
        """Megabytes in one piece would hold the thread for seconds and take a gigabyte. Slices let others in between.

        Cuts add a few tokens, hence the wide margin; the engine makes the exact check.
        """
        if len(text.encode()) <= max(_SLICE_CHARACTERS, 2 * context):
            return
        num_tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            num_tokens += len(await self._run(partial(self._tokenizer.encode, text[start : start + _SLICE_CHARACTERS])))
            if num_tokens > 2 * context:
                message = f"the context holds {context} tokens, too few for a prompt of {len(text)} characters"
                raise RequestError(message, param, "context_length_exceeded")

    async def _run(self, call: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(call))
