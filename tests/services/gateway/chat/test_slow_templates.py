"""A template whose time grows with the square of the messages, as Gemma 4's and gpt-oss's do."""

import asyncio
import threading

import pytest

from outrider import RequestError
from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.chat.conversation import ChatMessage, Conversation, EarlierToolCall, TemplateInput
from outrider_services.gateway.chat.template import TemplateAdapter
from outrider_services.gateway.generation.encoder import PromptEncoder
from tests.services.gateway.chat.templates import GEMMA, HARMONY

USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(("source", "limit"), [(GEMMA, 2048), (HARMONY, 4096)], ids=["gemma", "harmony"])
def test_too_many_turns_are_refused_before_the_template_runs(target, source, limit):
    adapter = TemplateAdapter(Tokenizer(target, source), with_tools=False)

    def adapt(num_calls):
        calls = [EarlierToolCall("id", "f", {})] * num_calls
        return adapter.adapt(Conversation([ChatMessage("user", "Hi"), ChatMessage("assistant", "", tool_calls=calls)]))

    assert sum(len(message.get("tool_calls", ())) for message in adapt(limit - 2).messages) == limit - 2
    with pytest.raises(RequestError, match=f"has {limit + 1} messages and tool calls, .* limited to {limit}"):
        adapt(limit - 1)


@pytest.mark.parametrize("messages", [[USER] * 200, [USER | {"tool_calls": [{}] * 200}]])
def test_other_prompts_do_not_wait_for_a_long_chat(target, monkeypatch, messages):
    tokenizer, has_begun, may_end = Tokenizer(target), threading.Event(), threading.Event()
    encoder = PromptEncoder(tokenizer)

    def write_chat(*_):
        has_begun.set()
        return "long" if may_end.wait(30) else "it held the other prompt up"

    async def encode_both():
        long = asyncio.create_task(encoder.encode(TemplateInput(messages, [], {}), 8192))
        await asyncio.to_thread(has_begun.wait, 30)
        await encoder.encode("short", 8192)
        may_end.set()
        return await long

    monkeypatch.setattr(tokenizer, "write_chat", write_chat)
    assert tokenizer.decode(asyncio.run(encode_both())) == "long"
