"""What vLLM's and llama.cpp's fields do to a reply."""

import json
import re
from typing import get_type_hints

import jsonschema_rs
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from outrider import RequestError
from outrider_services.gateway.auth import ApiKey
from outrider_services.gateway.generation.field_tables import HINTS, NEUTRAL_VALUES, SYNONYMS
from outrider_services.gateway.http.unknown_fields import HEADER
from outrider_services.gateway.openai.schemas import ChatBody, CompletionBody
from tests import tiny
from tests.services.gateway.openai.test_errors import CHAT, TEXT, error_of
from tests.services.gateway.openai.test_replies import LETTERS
from tests.services.rig import serving, with_keys

SAMPLED = {"logit_bias": LETTERS, "temperature": 2, "seed": 1, "max_tokens": 12}
SCHEMA = {"enum": [{"a": 1}]}
GBNF = 'root ::= "<" digit digit ">"\ndigit ::= [0-9]'
# The fields that SillyTavern sends to a vLLM server, with its samplers off.
SILLYTAVERN = {
    **{"max_new_tokens": 2, "top_p": 1, "typical_p": 1, "typical": 1, "min_p": 0, "repetition_penalty": 1, "top_k": 0},
    **{"skew": 0, "min_tokens": 0, "add_bos_token": True, "smoothing_factor": 0, "smoothing_curve": 1, "top_a": 0},
    **{"dry_allowed_length": 2, "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": '["\\n"]', "tfs": 1},
    **{"dry_penalty_last_n": 0, "max_tokens_second": 0, "stopping_strings": ["\nUser:"], "stop": ["\nUser:"]},
    **{"truncation_length": 8192, "ban_eos_token": False, "skip_special_tokens": True, "include_reasoning": True},
    **{"mirostat_mode": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "custom_token_bans": "", "banned_strings": []},
    **{"api_type": "vllm", "api_server": "local", "xtc_threshold": 0.1, "xtc_probability": 0, "nsigma": 0, "n": 1},
    **{"top_n_sigma": 0, "min_keep": 0, "ignore_eos": False, "spaces_between_special_tokens": True},
}


@pytest.fixture(scope="module")
def document(rig):
    return rig.http.get("/openapi.json").json()


@pytest.fixture(params=[CHAT, TEXT], ids=["chat", "completions"])
def ask(request, rig, document):
    """Returns the reply, or a stream's chunks, once they and the request are known to fit the OpenAPI document."""
    path, body = request.param
    operation = document["paths"][path]["post"]

    def check(part, content):
        jsonschema_rs.validate(part["schema"] | {"components": document["components"]}, content)
        return content

    def ask(**fields):
        sent = check(operation["requestBody"]["content"]["application/json"], body | fields)
        response = rig.http.post(path, json=sent)
        assert response.status_code == 200, response.text
        assert HEADER not in response.headers
        described = operation["responses"]["200"]["content"][response.headers["content-type"].partition(";")[0]]
        if fields.get("stream"):
            chunk = {"schema": described["schema"]["properties"]["data"]["anyOf"][0]["contentSchema"]}
            return [check(chunk, json.loads(data)) for data in re.findall(r"data: (\{.*)", response.text)]
        return check(described, response.json())

    return lambda **fields: ask(**json.loads(json.dumps(fields)))


def text_of(reply):
    choice = reply["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def about_prompt(reply, name):
    """Chat has it beside the choices, and completions in each."""
    return (reply if reply["object"].startswith("chat") else reply["choices"][0]).get(name)


def test_stop_reason_and_the_stop_in_the_text(ask):
    text = text_of(ask(**SAMPLED))
    stop, token = text[4:7], ord(text[5])
    for fields, reason, end, length in (
        ({"stop": stop}, stop, text.index(stop), 3),
        ({"stop_token_ids": [token]}, token, text.index(text[5]), 1),
    ):
        reply = ask(**SAMPLED, **fields)
        assert (text_of(reply), reply["choices"][0]["stop_reason"]) == (text[:end], reason)
        assert ask(**SAMPLED, **fields, stream=True)[-1]["choices"][0]["stop_reason"] == reason
        assert text_of(ask(**SAMPLED, **fields, include_stop_str_in_output=True)) == text[: end + length]
    assert ask(logit_bias={tiny.END: 100})["choices"][0]["stop_reason"] is None


def test_skip_special_tokens(ask):
    assert text_of(ask(logit_bias={tiny.START: 100})) == ""
    assert text_of(ask(logit_bias={tiny.START: 100}, skip_special_tokens=False)) == "<|start|>" * 2


def test_bad_words_and_allowed_tokens(ask):
    options = {"allowed_token_ids": [*b"ab"], "temperature": 2, "seed": 1, "max_tokens": 24}
    free, limited = text_of(ask(**options)), text_of(ask(**options, bad_words=["aa", "bb"]))
    assert re.fullmatch("[ab]{24}", free) and re.search("aa|bb", free)
    assert limited in ("ab" * 12, "ba" * 12)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}, r'\{"a": 1\}'),
        ({"structured_outputs": {"json_object": True}, "logit_bias": {ord("}"): 100}}, r"\{\}"),
        ({"structured_outputs": {"regex": "[a-c]{3}!"}}, "[a-c]{3}!"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'start: "x" /[0-9]/'}}, "x[0-9]"),
        ({"guided_json": json.dumps(SCHEMA), "guided_decoding_backend": "xgrammar"}, r'\{"a": 1\}'),
        ({"guided_regex": "[a-c]{3}!", "response_format": {"type": "text"}}, "[a-c]{3}!"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": GBNF}, "<[0-9]{2}>"),
        ({"grammar": GBNF}, "<[0-9]{2}>"),
        ({"json_schema": SCHEMA, "grammar": ""}, r'\{"a": 1\}'),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, r'\{"a": 1\}'),
    ],
)
@pytest.mark.matrix
def test_each_spelling_of_a_form(ask, fields, pattern):
    reply = ask(max_tokens=20, seed=1, **fields)
    assert re.fullmatch(pattern, text_of(reply))
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_token_ids_whole_and_streamed(rig, ask):
    options = SAMPLED | {"n": 2, "return_token_ids": True, "stop": [f"{chr(letter)}?" for letter in LETTERS]}
    reply, chunks = ask(**options), ask(**options, stream=True, speculation="off")
    prompt = rig.engine.requests[-1][0]
    assert about_prompt(reply, "prompt_token_ids") == about_prompt(chunks[0], "prompt_token_ids") == prompt
    assert sum(bool(about_prompt(chunk, "prompt_token_ids")) for chunk in chunks) == 1 + ("text" in reply["object"])
    assert bytes(reply["choices"][0]["token_ids"]).decode() == text_of(reply)
    streamed = [[], []]
    for [choice] in (chunk["choices"] for chunk in chunks):
        streamed[choice["index"]] += choice["token_ids"]
    assert streamed == [choice["token_ids"] for choice in reply["choices"]]
    assert "token_ids" not in ask()["choices"][0]


def test_tokens_named_by_their_ids(rig):
    options = {"return_tokens_as_token_ids": True, "logit_bias": {65: 100}, "max_tokens": 1}
    assert rig.chat(logprobs=True, **options).choices[0].logprobs.content[0].token == "token_id:65"
    assert rig.complete(logprobs=0, **options).choices[0].logprobs.tokens == ["token_id:65"]


def test_prompt_logprobs_are_those_of_an_echo(rig, ask):
    first, *positions = about_prompt(ask(prompt_logprobs=2, n=2, max_tokens=0), "prompt_logprobs")
    prompt = rig.engine.requests[-1][0]
    echoed = rig.complete(prompt, echo=True, logprobs=2, max_tokens=0).choices[0].logprobs
    assert first is None
    for token, position, logprob, top in zip(
        prompt[1:], positions, echoed.token_logprobs[1:], echoed.top_logprobs[1:], strict=True
    ):
        own, ranked = position[str(token)], {entry["rank"]: entry["logprob"] for entry in position.values()}
        assert (own["logprob"], own["decoded_token"]) == (
            pytest.approx(logprob),
            rig.engine.tokenizer.token_bytes(token).decode(),
        )
        assert [ranked[1], ranked[2]] == pytest.approx(sorted(top.values(), reverse=True)[:2])
        assert len(position) == 2 + (own["rank"] is None)


def test_prompt_logprobs_leave_a_completions_own_as_they_were(rig):
    for echo in (False, True):
        plain, both = (rig.complete(echo=echo, logprobs=1, prompt_logprobs=k).choices[0] for k in (None, 3))
        assert both.logprobs.tokens == plain.logprobs.tokens
        assert [len(top or ()) for top in both.logprobs.top_logprobs] == [
            len(top or ()) for top in plain.logprobs.top_logprobs
        ]
        assert len(both.prompt_logprobs[1]) >= 3
    fewer = rig.complete(echo=True, logprobs=3, prompt_logprobs=0).choices[0]
    assert {len(position) for position in fewer.prompt_logprobs[1:]} == {1}
    assert error_of(rig.http.post(TEXT[0], json=TEXT[1] | {"prompt_logprobs": 1, "stream": True}), 400)["param"]


def test_the_prompts_tokens_in_a_reply_are_limited(rig, monkeypatch):
    monkeypatch.setattr("outrider_services.gateway.generation.sampling._MAX_RETURNED_TOKENS", 5)
    body = TEXT[1] | {"return_token_ids": True, "n": 3}
    assert error_of(rig.http.post(TEXT[0], json=body), 400)["param"] == "return_token_ids"


def test_the_three_endings_of_a_chat_also_in_tokenize(rig):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    opened = [tiny.START, *b"user\nHi", tiny.END, tiny.START, *b"assistant\nSo"]
    for fields, expected in (
        ({}, [*opened, tiny.END, tiny.START, *b"assistant\n"]),
        ({"add_generation_prompt": False}, [*opened, tiny.END]),
        ({"continue_final_message": True, "add_generation_prompt": False}, opened),
    ):
        reply = rig.chat(messages, **fields).choices[0].message.content
        assert reply == rig.complete(expected, max_tokens=12).choices[0].text
        assert rig.http.post("/tokenize", json={"messages": messages} | fields).json()["tokens"] == expected


def test_synonyms(rig):
    values = {"max_tokens": 3, "min_tokens": 1, "repetition_penalty": 1.5, "n": 2, "seed": 7, "stop": ["a"]}
    for alias, name in SYNONYMS.items():
        value = values.get(name, GBNF)
        assert getattr(CompletionBody.parse({"prompt": "a", alias: value}), name) == value
    assert rig.complete(n_predict=3, max_new_tokens=3).usage.completion_tokens == 3
    assert rig.complete("a" * 490, n_predict=-1).usage.completion_tokens == 22


def test_hints_and_neutral_values_change_nothing(rig, ask):
    def sent(**fields):
        ask(seed=1, **fields)
        return rig.engine.requests[-1][:2]

    neutral = {name: values[-1] for name, values in NEUTRAL_VALUES.items() if values}
    assert sent(**neutral, **dict.fromkeys(HINTS, "any"), stream_options={"include_obfuscation": True}) == sent()
    assert sent(**SILLYTAVERN) == sent(stop=["\nUser:"], repetition_penalty=1)
    assert rig.complete(repeat_last_n=64).choices == rig.complete().choices


@pytest.mark.parametrize("body_type", [ChatBody, CompletionBody])
def test_every_feature_that_is_not_implemented_is_refused_by_name(body_type):
    body = (CHAT if body_type is ChatBody else TEXT)[1] | {"repetition_penalty": 2}
    for name in body_type.neutral_values.keys() - body_type.model_fields.keys():
        with pytest.raises(RequestError, match=f"{name} is not supported"):
            body_type.parse(body | {name: 0.5})
    assert not set(body_type.ignored_fields) & {*body_type.neutral_values, *body_type.model_fields}


@pytest.mark.parametrize(
    ("body_type", "sdk"), [(ChatBody, chat_create_params), (CompletionBody, completion_create_params)]
)
def test_every_field_of_the_openai_sdk_is_known(body_type, sdk):
    known = {*body_type.model_fields, *body_type.neutral_values, *body_type.ignored_fields}
    assert get_type_hints(sdk.CompletionCreateParamsStreaming).keys() <= known


def test_a_key_can_be_learned_from_despite_store_false(target):
    keys = [ApiKey("agent", "always", "always"), ApiKey("user", "asked", True), ApiKey("private", "never", False)]
    with serving(target, access=with_keys(keys)) as rig:

        def is_stored(key, store):
            headers = {"Authorization": f"Bearer {key}"}
            rig.http.post(CHAT[0], json=CHAT[1] | {"store": store}, headers=headers).raise_for_status()
            return rig.engine.requests[-1][1].store

        assert [is_stored(key, False) for key in ("always", "asked", "never")] == [True, False, False]
        assert [is_stored(key, True) for key in ("always", "asked", "never")] == [True, True, False]
