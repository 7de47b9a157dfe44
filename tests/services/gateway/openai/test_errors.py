"""What a bad request, or a wrong key, gets back."""

import asyncio

import openai
import pytest

from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.auth import ApiKey
from outrider_services.gateway.generation.encoder import PromptEncoder
from outrider_services.gateway.http.request_body import MAX_BODY_BYTES
from tests import tiny
from tests.services.rig import serving, wait_until, with_keys

CHAT = ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
TEXT = ("/v1/completions", {"prompt": "Hi", "max_tokens": 2})
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def tool(**fields):
    return {"type": "function", "function": {"name": "f", **fields}}


def following(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


TOOL = tool()


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "change", "param"),
    [
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"best_of": 2}, "best_of"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": 'a" | "b'}}]}, "tools[0].function.name"),
        (CHAT, {"chat_template_kwargs": {"messages": {"<|end|>": 1}}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"assistant": "a word of the template's text"}}, "chat_template_kwargs"),
        (CHAT, {"n": 2, "prediction": {"type": "content", "content": "a"}}, "prediction"),
        (CHAT, {"tools": [tool(parameters={"not": {"required": ["a"]}}, strict=True)]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, following({"type": "array", "uniqueItems": True}), "response_format"),
        (CHAT, following({"$ref": "#"}), "response_format"),
        (CHAT, following({"$ref": "other.json"}), "response_format"),
        (CHAT, following({"enum": ["a" * 600_000]}), "response_format"),
        (CHAT, following({}) | {"ignore_eos": True}, "ignore_eos"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "user", "content": "", "tool_call_id": "1"}]}, "messages[0]"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"stream_options": {"include_usag": True}}, "stream_options.include_usag"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "narrator", "content": "4"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        (CHAT, {"messages": [{"role": "user", "content": "", "prefix": True}]}, "messages[0]"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        (CHAT, {"reasoning_effort": "much"}, "reasoning_effort"),
        (CHAT, {"reasoning_effort": "low", "reasoning": {"effort": "high"}}, "reasoning_effort"),
        (CHAT, {"reasoning": {"max_tokens": 100}}, "reasoning.max_tokens"),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 100}}, "thinking"),
        (CHAT, {"functions": [TOOL["function"]], "tools": [TOOL]}, "functions"),
        (CHAT, {"functions": [TOOL["function"]] * 2}, "functions"),
        (CHAT, {"functions": [TOOL["function"]], "function_call": {"name": "g"}}, "function_call"),
        (CHAT, {"function_call": {"name": "f"}}, "function_call"),
        (CHAT, {"function_call": "required"}, "function_call"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (CHAT, following({}) | {"grammar": 'root ::= "a"'}, "grammar"),
        (CHAT, {"guided_json": "{"}, "guided_json"),
        (CHAT, {"guided_json": " " * 600_000}, "guided_json"),
        (CHAT, {"guided_json": {"$ref": "#"}}, "guided_json"),
        (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        (TEXT, {"guided_grammar": "start: missing"}, "guided_grammar"),
        (TEXT, {"suffix": "a"}, "suffix"),
        (TEXT, {"n_predict": 3}, "n_predict"),
        (TEXT, {"max_tokens": None, "max_new_tokens": 0}, "max_new_tokens"),
        (TEXT, {"repeat_penalty": 0}, "repeat_penalty"),
        (TEXT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (TEXT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (TEXT, {"truncate_prompt_tokens": 513}, "truncate_prompt_tokens"),
        (TEXT, {"truncate_prompt_tokens": -1, "max_tokens": 512}, "max_tokens"),
        (TEXT, {"prompt_logprobs": 20, "n": 128, "prompt": "a" * 500}, "prompt_logprobs"),
        (TEXT, {"allowed_token_ids": [100_000]}, "allowed_token_ids"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": 3}, "max_completion_tokens"),
        (TEXT, {"echo": True, "logprobs": 20, "n": 128, "prompt": "a" * 500}, "echo"),
        (TEXT, {"n": 100, "prompt": ["a"] * 3}, "n"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [100_000]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 257}, "prompt"),
        (TEXT, {"temperature": "0"}, "temperature"),
        (TEXT, {"temperature": 3}, "temperature"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"max_tokens": True}, "max_tokens"),
        (TEXT, {"top_k": 10**30}, "top_k"),
        (TEXT, {"logit_bias": {"x": 1}}, "logit_bias.x"),
        (TEXT, {"logit_bias": {"100000": 1}}, "logit_bias"),
        (TEXT, {"stop": ["a"] * 65}, "stop"),
        (TEXT, {"speculation": "fast"}, "speculation"),
        (TEXT, {"speculation": {"version": "v1"}}, "speculation"),
        (TEXT, {"speculation": {"drafter": "nobody"}}, "speculation"),
    ],
)
def test_a_bad_option_is_named_before_any_stream_starts(rig, route, change, param, stream):
    path, body = route
    error = error_of(rig.http.post(path, json=body | change | {"stream": stream}), 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "top_p": NaN}', b'{"prompt": "\\ud83d"}', b"[" * 100_000],
    ids=["empty", "cut short", "array", "not utf-8", "nan", "half a surrogate pair", "deep"],
)
def test_a_body_that_is_no_json_object(rig, content):
    assert "body" in error_of(rig.http.post("/v1/completions", content=content), 400)["message"]


def test_body_size_is_capped_with_or_without_a_stated_length(rig):
    body = b" " * (MAX_BODY_BYTES + 1)
    error_of(rig.http.post("/v1/completions", content=body), 413)
    error_of(rig.http.post("/v1/completions", content=iter([body])), 413)


def test_a_huge_prompt_is_refused_without_being_tokenised_whole(rig):
    text = "ab " * 1_000_000
    for path, body in ((TEXT[0], {"prompt": text}), (CHAT[0], {"messages": [{"role": "user", "content": text}]})):
        error = error_of(rig.http.post(path, json=body), 400)
        assert error["code"] == "context_length_exceeded"
        assert "characters" in error["message"]


def test_a_long_text_of_few_tokens_is_tokenised_whole(target):
    tokens = asyncio.run(PromptEncoder(Tokenizer(target)).encode("<|start|>" * 4000, max_model_len=4001))
    assert tokens == [tiny.START] * 4000


def test_unknown_model_path_and_method(rig):
    assert error_of(rig.http.post(TEXT[0], json=TEXT[1] | {"model": "other"}), 404)["code"] == "model_not_found"
    error_of(rig.http.get("/v1/models/other"), 404)
    error_of(rig.http.get("/v1/embeddings"), 404)
    error_of(rig.http.get(TEXT[0]), 405)


@pytest.mark.parametrize(
    "extreme", [{"top_k": 2**63 - 1}, {"seed": 2**64 - 1}, {"seed": -(2**63)}, {"temperature": 1e-300}, {"top_p": 0}]
)
def test_extreme_but_valid_values_are_served(rig, extreme):
    assert rig.complete(**{"temperature": 1} | extreme).usage.completion_tokens == 16


def test_one_bad_prompt_withdraws_the_others_of_its_request(rig):
    with rig.holding():
        error = error_of(rig.http.post(TEXT[0], json={"prompt": ["fine", "x" * 600], "stream": True}), 400)
        assert error["code"] == "context_length_exceeded"
        assert rig.num_in_engine() == 0


def test_a_dead_engine_ends_streams_with_an_error_and_fails_health_checks(target):
    with serving(target) as rig:
        step = rig.engine.step

        def step_once():
            outputs = step()
            rig.engine.broken = True
            return outputs

        rig.engine.step = step_once
        stream = rig.complete(stream=True, logprobs=0)
        next(stream)
        with pytest.raises(openai.APIError, match="stopped during this request"):
            next(stream)
        wait_until(lambda: rig.http.get("/health").status_code == 503)
        assert error_of(rig.http.post(TEXT[0], json=TEXT[1]), 503)["type"] == "server_error"
        with pytest.raises(RuntimeError, match="thread has stopped"):
            rig.host.check_health()


def test_each_key_opens_only_its_own_routes(target):
    with serving(target, access=with_keys([ApiKey("user", "user-key")], "admin-key")) as rig:

        def statuses(authorization):
            headers = {"Authorization": authorization} if authorization else {}
            posts = [rig.http.post(path, json=body, headers=headers) for path, body in (CHAT, TEXT)]
            gets = [rig.http.get(path, headers=headers) for path in ("/v1/models", "/admin/status", "/health")]
            return [response.status_code for response in posts + gets]

        assert statuses("Bearer user-key") == statuses("bearer user-key") == [200, 200, 200, 401, 200]
        assert statuses("Bearer admin-key") == [401, 401, 401, 200, 200]
        for wrong in (None, "Bearer user-ke", "Basic user-key", "Bearer clé".encode()):
            assert statuses(wrong) == [401, 401, 401, 401, 200]
        assert rig.engine.requests[-1][2]["tenant"] == "user"


@pytest.mark.parametrize("headers", [{"Origin": "https://app.example"}, {"Host": "app.example"}])
def test_listed_origins_may_call_the_api_but_not_the_admin_routes(target, headers):
    with serving(target, origins=["https://app.example"]) as rig:

        def allowed(path, origin):
            asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
            return rig.http.options(path, headers=asking | {"Origin": origin}).headers.get(
                "access-control-allow-origin"
            )

        assert allowed(CHAT[0], "https://app.example") == "https://app.example"
        assert allowed(CHAT[0], "https://other.example") is allowed("/admin/purge", "https://app.example") is None
        answer = rig.http.post(CHAT[0], json=CHAT[1] | {"stream": True}, headers={"Origin": "https://app.example"})
        assert answer.headers["access-control-allow-origin"] == "https://app.example"
        error_of(rig.http.post("/admin/drafts/unpin", headers=headers), 403)
        error_of(rig.http.get("/admin/status", headers=headers, auth=None), 403)
