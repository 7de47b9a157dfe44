"""Tools, reasoning and structured output, through the openai SDK."""

import json
from contextlib import ExitStack
from functools import cache
from typing import Literal

import openai
import pydantic
import pytest

from tests import tiny
from tests.services.gateway.chat import templates
from tests.services.rig import MODEL, serving
from tests.services.scripted import force_reply, prompt_of

FORMATS = {"hermes": templates.HERMES, "llama": templates.LLAMA, "prompted": None}
USER = [{"role": "user", "content": "Hi"}]
ENDS = [tiny.END, tiny.SECOND_END]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "서울"]
    is_return: bool


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": {"a": {"type": "boolean"}}}}}


GO = openai.pydantic_function_tool(Trip, name="go")
STAY = {"type": "function", "function": {"name": "stay"}}


@pytest.fixture(scope="module")
def rig_for(tmp_path_factory):
    model = tiny.write_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)
    with ExitStack() as stack:
        yield cache(lambda template: stack.enter_context(serving(model, model, template=template)))


def ask(rig, *, stream=False, extra=None, **options):
    """The choice, whole or as the SDK rebuilds it from a stream."""
    options = {"model": MODEL, "messages": USER, "max_tokens": 400, "temperature": 0, "extra_body": extra} | options
    if not stream:
        return rig.client.chat.completions.create(**options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in rig.client.chat.completions.create(stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content, calls, choice.finish_reason


def is_allowed(rig, text, **options):
    """Whether the grammar that a request gets lets the model write this reply."""
    ask(rig, max_tokens=1, **options)
    matcher = rig.engine.compile_grammar(rig.engine.requests[-1][1].grammar)
    return matcher.consume_tokens(rig.engine.tokenizer.encode(text)) and matcher.is_accepting()


def test_control_tokens_cannot_be_kept_where_they_would_hide_a_call(rig_for):
    with pytest.raises(openai.BadRequestError, match="skip_special_tokens"):
        ask(rig_for(templates.LLAMA), tools=[STAY], extra={"skip_special_tokens": False})


def test_parse_returns_the_model_class(rig_for):
    client = rig_for(None).client
    for seed in range(4):
        reply = client.chat.completions.parse(model=MODEL, messages=USER, response_format=Trip, seed=seed)
        assert isinstance(reply.choices[0].message.parsed, Trip)


def test_json_object_on_both_routes(rig_for):
    options = {"response_format": {"type": "json_object"}, "logit_bias": dict.fromkeys(b'"}', 20), "ignore_eos": False}
    rig = rig_for(None)
    assert isinstance(json.loads(rig.chat(max_tokens=400, **options).choices[0].message.content), dict)
    assert isinstance(json.loads(rig.complete(max_tokens=400, **options).choices[0].text), dict)


@pytest.mark.parametrize("name", FORMATS)
def test_required_and_named_calls_are_enforced_and_can_be_answered(rig_for, name):
    rig = rig_for(FORMATS[name])
    options = {"tools": [GO, STAY], "extra": {"chat_template_kwargs": {"enable_thinking": False}}}
    named = ask(rig, tool_choice={"type": "function", "function": {"name": "go"}}, **options)
    [call] = named.message.tool_calls
    assert (named.finish_reason, named.message.content, call.function.name) == ("tool_calls", None, "go")
    Trip.model_validate_json(call.function.arguments)
    assert '"name": "stay"' in prompt_of(rig)

    options |= {"tool_choice": "required", "logit_bias": dict.fromkeys(ENDS, -100), "max_tokens": 200}
    assert len(ask(rig, parallel_tool_calls=False, **options).message.tool_calls) == 1
    several = ask(rig, **options)
    assert len({call.id for call in several.message.tool_calls}) > 1
    assert summary(ask(rig, stream=True, **options)) == summary(several)

    results = [{"role": "tool", "tool_call_id": call.id, "content": f"result <|end|> {index}"} for index in range(2)]
    twice = named.message.model_dump() | {"tool_calls": [call.model_dump()] * 2}
    ask(rig, messages=[*USER, twice, *results], tools=[GO], max_tokens=1)
    assert prompt_of(rig).count(call.function.arguments) == 2
    assert bytes(token for token in rig.engine.requests[-1][0] if token < 256).count(b"result <|end|>") == 2


@pytest.mark.parametrize("length", ["off", 1, 2, 3, 7, 20, 128])
def test_markers_inside_one_run(rig_for, monkeypatch, length):
    rig = rig_for(templates.HERMES)
    calls = [f'<tool_call>\n{{"name": "{name}", "arguments": {{"a": true}}}}\n</tool_call>' for name in "fg"]
    force_reply(rig, monkeypatch, "<think>\n흠\n</think>\n\nWait.\n" + "\n".join(calls))
    expected = ("흠", "Wait.", [("f", '{"a": true}'), ("g", '{"a": true}')], "tool_calls")
    for stream in (False, True):
        choice = ask(rig, stream=stream, tools=[tool("f"), tool("g")], extra={"speculation": length})
        assert summary(choice) == expected


def test_markers_are_text_without_tools_or_a_template_that_reasons(rig_for, monkeypatch):
    rig, text = rig_for(None), '<think>a</think><tool_call>{"name": "stay"}</tool_call>'
    force_reply(rig, monkeypatch, text)
    assert summary(ask(rig)) == summary(ask(rig, tools=[STAY], tool_choice="none")) == ("", text, [], "stop")
    assert "stay" not in prompt_of(rig)


def test_a_prompt_that_begins_the_reasoning(rig_for, monkeypatch):
    rig = rig_for(templates.HERMES)
    force_reply(rig, monkeypatch, "Hm.</think>Yes")
    assert summary(ask(rig, extra={"chat_template_kwargs": {"begin_thinking": True}})) == ("Hm.", "Yes", [], "stop")


def test_a_strict_tool_leaves_the_choice_to_the_model(rig_for):
    good, bad = ('{"city": "Oslo", "is_return": true}', '{"city": "Rome", "is_return": true}')
    hermes, llama = '<tool_call>\n{"name": "go", "arguments": %s}\n</tool_call>', '{"name": "go", "parameters": %s}'
    for template, before, call in (
        (templates.HERMES, "<think>a <tool_call> b</think>\n\nWell. ", hermes),
        (templates.HERMES, "", hermes),
        (None, "Well.\n", hermes),
        (templates.LLAMA, "", llama),
    ):
        rig = rig_for(template)
        assert is_allowed(rig, before + "Just words, <b> {}.", tools=[GO])
        assert is_allowed(rig, before + call % good, tools=[GO])
        assert not is_allowed(rig, before + call % bad, tools=[GO])


def test_reasoning_may_come_before_structured_output(rig_for):
    rig, options = rig_for(templates.HERMES), {"response_format": {"type": "json_object"}}
    assert is_allowed(rig, "<think>free text</think>\n\n{}", **options)
    assert is_allowed(rig, "{}", **options)
    assert is_allowed(rig, '<tool_call>\n{"name": "stay", "arguments": {}}\n</tool_call>', tools=[STAY], **options)
    assert not is_allowed(rig, "<think></think>words", **options)


def test_allowed_tools_limit_the_calls_but_not_the_prompt(rig_for):
    rig, call = rig_for(templates.HERMES), '<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>'
    subset = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}} for name in "fg"]}
    options = {"tools": list(map(tool, "fgh")), "tool_choice": {"type": "allowed_tools", "allowed_tools": subset}}
    assert [is_allowed(rig, call % name, **options) for name in "fgh"] == [True, True, False]
    assert '"name": "h"' in prompt_of(rig)
    with pytest.raises(openai.BadRequestError, match="not in tools"):
        ask(rig, **options | {"tools": [tool("f")]})


@pytest.mark.parametrize("stream", [False, True])
def test_the_older_functions_are_called_and_answered(rig_for, stream):
    rig, options = (
        rig_for(templates.HERMES),
        {"functions": [GO["function"], STAY["function"]], "reasoning_effort": "none"},
    )
    choice = ask(rig, stream=stream, function_call={"name": "go"}, **options)
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, choice.message.tool_calls) == ("function_call", "go", None)
    Trip.model_validate_json(call.arguments)

    called = {"role": "assistant", "content": None, "function_call": {"name": "go", "arguments": call.arguments}}
    ask(rig, messages=[*USER, called, {"role": "function", "name": "go", "content": "Gone."}], max_tokens=1, **options)
    older = prompt_of(rig)
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": called["function_call"]}]}
    result = {"role": "tool", "tool_call_id": "1", "content": "Gone."}
    ask(rig, messages=[*USER, called, result], tools=[GO, STAY], reasoning_effort="none", max_tokens=1)
    assert older == prompt_of(rig)
    ask(rig, function_call="none", max_tokens=1, **options)
    assert "stay" not in prompt_of(rig)


def test_the_older_functions_allow_one_call(rig_for):
    rig, call = rig_for(templates.HERMES), '<tool_call>\n{"name": "stay", "arguments": {}}\n</tool_call>'
    texts = ("Words.", call, f"{call}\n{call}")
    assert [is_allowed(rig, text, functions=[STAY["function"]]) for text in texts] == [True, True, False]


def test_tools_in_an_unknown_format_are_refused(rig_for):
    with pytest.raises(openai.BadRequestError, match="calls in a format that this server cannot read"):
        ask(rig_for(templates.UNKNOWN), tools=[STAY])


def test_a_control_token_in_the_name_of_a_field_never_reaches_the_model(rig_for):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"<|second_end|>": {}}}}}]
    with pytest.raises(openai.BadRequestError, match="tools has the control token"):
        ask(rig_for(templates.HERMES), tools=tools)
    ask(rig_for(None), tools=tools, max_tokens=1)
    assert tiny.SECOND_END not in rig_for(None).engine.requests[-1][0]
