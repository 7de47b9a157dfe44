"""Several choices, echoed prompts, and the routes for tokens."""

import openai
import pytest

from tests import tiny


def test_n_choices_follow_their_prompts_and_are_billed_one_prompt(rig):
    options = {"temperature": 1, "max_tokens": 8}
    reply = rig.complete(["abc", "defgh"], n=3, seed=5, **options)
    alone = [rig.complete(text, seed=5 + k, **options).choices[0].text for text in ("abc", "defgh") for k in range(3)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
    assert len(set(alone)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 48)


def test_n_chat_streams_rebuild_the_whole_choices(rig):
    options = {"n": 2, "seed": -1, "temperature": 1}
    texts = ["", ""]
    for chunk in rig.chat(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in rig.chat(**options).choices]
    assert texts[0] != texts[1]


@pytest.mark.parametrize("prompt", ["é<|start|>ab", [*"é".encode(), tiny.START, *b"ab"]])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_puts_the_prompt_and_its_logprobs_first(rig, prompt, max_tokens):
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "logit_bias": {ord("z"): 100}}
    reply = rig.complete(prompt, **options)
    [choice] = reply.choices
    assert (choice.text, reply.usage.completion_tokens) == ("é<|start|>ab" + "z" * max_tokens, max_tokens)
    assert choice.logprobs.tokens[2:] == ["<|start|>", "a", "b", *"z" * max_tokens]
    assert choice.logprobs.text_offset == [0, 0, 1, 10, 11, 12, 13, 14][: 5 + max_tokens]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.top_logprobs[3]["a"] == choice.logprobs.token_logprobs[3] < 0
    chunks = [chunk.choices[0] for chunk in rig.complete(prompt, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_prompt_that_fills_the_context_can_be_scored(rig):
    assert len(rig.complete("a" * 512, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens) == 512


def test_a_whole_reply_with_too_many_logprobs_is_refused(rig, monkeypatch):
    monkeypatch.setattr("outrider_services.gateway.generation.service.MAX_HELD_LOGPROBS", 40)
    with pytest.raises(openai.BadRequestError, match="stream it"):
        rig.complete(logprobs=2)
    assert len(list(rig.complete(logprobs=2, stream=True))) > 1


def test_scoring_a_greedy_reply_finds_it_greedy(rig):
    """lm-eval asks in this way, and compares the floats exactly."""
    tokens = rig.chat(logprobs=True).choices[0].logprobs.content
    prompt = rig.engine.requests[-1][0]
    by_bytes = {rig.engine.tokenizer.token_bytes(token): token for token in range(tiny.VOCAB_SIZE)}
    whole = prompt + [by_bytes[bytes(token.bytes)] for token in tokens]
    scored = rig.complete([whole], echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert scored.token_logprobs[len(prompt) :] == [max(top.values()) for top in scored.top_logprobs[len(prompt) :]]
    assert scored.token_logprobs[len(prompt) : -1] == pytest.approx([token.logprob for token in tokens], abs=1e-4)


def test_tokenize_and_detokenize(rig):
    text = "안녕<|end|>" + "a" * 600  # longer than the context
    counted = rig.http.post("/tokenize", json={"prompt": text}).json()
    assert counted == {"tokens": [*"안녕".encode(), tiny.END, *b"a" * 600], "count": 607, "max_model_len": 512}
    assert rig.http.post("/detokenize", json={"tokens": counted["tokens"]}).json() == {"prompt": text}
    messages = [{"role": "user", "content": "Hi <|end|>"}]
    rig.chat(messages)
    assert rig.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == rig.engine.requests[-1][0]
    for path, body, param in ("/tokenize", {}, "prompt"), ("/detokenize", {"tokens": [tiny.VOCAB_SIZE]}, "tokens"):
        assert rig.http.post(path, json=body).json()["error"]["param"] == param
