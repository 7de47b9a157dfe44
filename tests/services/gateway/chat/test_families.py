"""Each family's prompts, and the replies of a scripted model in its format, through the real clients."""

import json
from contextlib import ExitStack
from functools import cache

import anthropic
import openai
import pytest

from outrider.text.tokenizer import Tokenizer
from outrider_services.gateway.generation.preparation import RequestPreparer
from tests.services.gateway.anthropic import calls as messages_api
from tests.services.gateway.chat import test_prompts, test_turns
from tests.services.gateway.chat.families import (
    ANALYSIS,
    FAMILIES,
    FINAL,
    NEXT,
    gemma_call,
    harmony_call,
    write_family_model,
    write_family_tokenizer,
    xml_call,
)
from tests.services.gateway.chat.test_prompts import AGAIN, TOOLS, USER, called, prepare, prompt, said
from tests.services.gateway.chat.test_tools import ask, summary
from tests.services.rig import MODEL, serving
from tests.services.scripted import prompt_of
from tests.vocabularies import real_template, script, template_folder

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
GO, OSLO = {"name": "go", "parameters": SCHEMA}, '{"city": "Oslo"}'
WHOLE = {"max_tokens": 200, "ignore_eos": False}
LISTED = f'[{{"name": "go", "arguments": {OSLO}}}]'
# The reasoning, a call with the token that ends the reply, and an answer with that token.
REPLIES = {
    "harmony": (f"{ANALYSIS}Hm.{NEXT}", harmony_call("go", OSLO) + "<|call|>", FINAL + "%s<|return|>"),
    "xml": ("Hm.\n</think>\n\n", xml_call("go", city="Oslo") + "<|end|>", "%s<|end|>"),
    "gemma": (
        "<|channel>thought\nHm.\n<channel|>",
        gemma_call("go", "{city:'Oslo'}") + "<|tool_response>",
        "%s<turn|>",
    ),
    "granite": ("", f"<|tool_call|>{LISTED}<|end|>", "%s<|end|>"),
    "phi": ("", f"<|tool_call|>{LISTED}<|/tool_call|><|end|>", "%s<|end|>"),
    "ministral": ("[THINK]Hm.[/THINK]", f"[TOOL_CALLS]go[ARGS]{OSLO}<|end|>", "%s<|end|>"),
}
SERVED = [pytest.param(name, marks=[pytest.mark.full] * (name != "harmony")) for name in REPLIES]


@pytest.fixture(scope="module")
def rig_for(tmp_path_factory):
    @cache
    def start(family):
        return stack.enter_context(serving(write_family_model(tmp_path_factory.mktemp(family), family), learn=False))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def say(monkeypatch):
    return lambda rig, text: script(monkeypatch, rig.engine.tokenizer.encode(text + "Runs on."))


@pytest.fixture(scope="module")
def tokenizer_for(tmp_path_factory):
    @cache
    def folder_for(family):
        write_family_tokenizer(folder := tmp_path_factory.mktemp(family), family)
        return folder

    return cache(lambda family, template=None: Tokenizer(folder_for(family), template))


@pytest.fixture(scope="module")
def text_for(tokenizer_for):
    preparer_for = cache(lambda *key: RequestPreparer(tokenizer_for(*key)))

    def text_for(family, messages=(USER,), template=None, **body):
        tokens = prepare(preparer_for(family, template), context=1 << 16, messages=list(messages), **body)[0].token_ids
        return tokenizer_for(family, template).decode(tokens, keep_control_tokens=True)

    return text_for


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", SERVED)
def test_reasoning_and_a_call_in_each_api(rig_for, say, family, stream):
    rig, (thought, call, answer) = rig_for(family), REPLIES[family]
    reasoning, tools = "Hm." * bool(thought), [{"type": "function", "function": GO}]
    say(rig, thought + call)
    choice = ask(rig, stream=stream, tools=tools)
    assert summary(choice) == (reasoning, None, [("go", OSLO)], "tool_calls")
    message = messages_api.ask(rig, stream=stream, tools=[{"name": "go", "input_schema": SCHEMA}])
    blocks = [("thinking", reasoning)] * bool(thought) + [("tool_use", "go", json.loads(OSLO))]
    assert messages_api.summary(message) == [*blocks, "tool_use"]

    def respond(items):
        options = {"model": MODEL, "input": items, "tools": [{"type": "function", **GO}], "temperature": 0}
        if not stream:
            return rig.client.responses.create(**options)
        with rig.client.responses.stream(**options) as events:
            return events.get_final_response()

    response = respond("Hi")
    *thoughts, item = response.output
    assert ("".join(each.content[0].text for each in thoughts), item.name, item.arguments) == (reasoning, "go", OSLO)
    counted = thought.removesuffix("<|start|>assistant").rstrip()
    assert response.usage.output_tokens_details.reasoning_tokens == len(rig.engine.tokenizer.encode(counted))

    say(rig, thought + answer % "Rain.")
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Wet."}
    assert respond([said("user", "Hi"), *(each.to_dict() for each in response.output), result]).output_text == "Rain."
    through_responses = prompt_of(rig)
    assert all(text in through_responses for text in (reasoning, "Oslo", "Wet."))
    result = said("tool", "Wet.", tool_call_id=choice.message.tool_calls[0].id)
    choice = ask(rig, stream=stream, tools=tools, messages=[said("user", "Hi"), choice.message.to_dict(), result])
    assert summary(choice) == (reasoning, "Rain.", [], "stop")
    assert prompt_of(rig) == through_responses


@pytest.mark.full
@pytest.mark.parametrize("family", REPLIES)
def test_grammars_and_stop_strings_after_the_reasoning(rig_for, say, family):
    rig, (thought, call, answer) = rig_for(family), REPLIES[family]
    reasoning, strict = "Hm." * bool(thought), {"tools": [{"type": "function", "function": GO | {"strict": True}}]}
    say(rig, thought + call)
    named = {"type": "function", "function": {"name": "go"}}
    for options in ({}, {"tool_choice": named}):
        assert summary(ask(rig, stop=["m", "O"], **strict | options)) == (reasoning, None, [("go", OSLO)], "tool_calls")
    say(rig, thought + answer % "{}")
    assert summary(ask(rig, response_format={"type": "json_object"})) == (reasoning, "{}", [], "stop")
    say(rig, thought + answer % "Some. More.")
    assert summary(ask(rig, stream=True, stop=[".", "a"])) == (reasoning, "Some", [], "stop")


def test_media_is_refused_in_each_api(rig_for):
    rig, cause = rig_for("harmony"), "runs only a model's text decoder"
    for kind in ("image_url", "input_audio", "video_url", "file"):
        for message in (said("user", [{"type": kind}]), said("tool", [{"type": kind}], tool_call_id="1")):
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(rig, messages=[message])
    for parts in ([{"type": "input_image"}], [{"type": "input_file"}]):
        for item in (said("user", parts), {"type": "function_call_output", "call_id": "1", "output": parts}):
            with pytest.raises(openai.BadRequestError, match=cause):
                rig.client.responses.create(model=MODEL, input=[item])
    for block in ({"type": "image"}, {"type": "document", "source": {"type": "base64"}}):
        for content in (block, {"type": "tool_result", "tool_use_id": "1", "content": [block]}):
            with pytest.raises(anthropic.BadRequestError, match=cause):
                messages_api.ask(rig, messages=[said("user", [content])])


@pytest.mark.full
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_an_xml_call_ends_reasoning_that_is_still_open(rig_for, say, tool_choice):
    say(rig := rig_for("xml"), "Hm.\n" + REPLIES["xml"][1])
    reply = rig.chat([USER], tools=[{"type": "function", "function": GO}], tool_choice=tool_choice, **WHOLE)
    assert summary(reply.choices[0]) == ("Hm.", None, [("go", OSLO)], "tool_calls")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("Hm.\n")


def test_harmony_gets_each_call_before_its_own_result(text_for):
    call, *results = called("Oslo", "Rome", content="Wait.", reasoning_content="Hm.")
    call["tool_calls"][1]["function"]["name"] = "clock"
    header = "<|start|>assistant to=functions.%s<|channel|>commentary json<|message|>"
    assert text_for("harmony", [USER, call, *results[::-1]], tools=TOOLS).endswith(
        f"{ANALYSIS}Hm.\n\nWait.<|end|>"
        f"{header % 'weather'}{OSLO}<|call|><|start|>functions.weather<|message|>Rain in Oslo.<|end|>"
        f'{header % "clock"}{{"city": "Rome"}}<|call|><|start|>functions.clock<|message|>Rain in Rome.{NEXT}'
    )
    numbered = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2], "default": 2}}}}
    assert " =2" in text_for("harmony", tools=[{"type": "function", "function": numbered}])


def test_harmonys_efforts(text_for):
    for effort, sent in ("minimal", "low"), ("medium", "medium"), ("max", "high"):
        assert f"Reasoning: {sent}<" in text_for("harmony", reasoning_effort=effort)
    assert text_for("harmony", reasoning_effort="none") == text_for("harmony", reasoning_effort="low") + ANALYSIS + NEXT


def test_no_effort_adds_nothing_for_a_model_that_reasons_only_without_tools(text_for):
    """As Granite 3.3."""
    template = "{% if thinking and not tools %}Use <think></think>.{% endif %}" + FAMILIES["granite"][0]
    options = {"template": template, "tools": TOOLS}
    assert text_for("granite", reasoning_effort="none", **options) == text_for("granite", **options)


def test_harmony_continues_either_channel(rig_for, say):
    rig = rig_for("harmony")
    say(rig, f" far.{NEXT}{FINAL}Four.<|return|>")
    opened = [USER, said("assistant", "", reasoning_content="So<|end|>", prefix=True)]
    assert summary(ask(rig, messages=opened)) == (" far.", "Four.", [], "stop")
    assert prompt_of(rig).endswith(f"{NEXT}{ANALYSIS}So<|end|>")
    assert bytes(rig.engine.requests[-1][0][-9:]) == b"So<|end|>"
    say(rig, " is.<|return|>")
    assert summary(ask(rig, messages=[USER, said("assistant", "It", prefix=True)])) == ("", " is.", [], "stop")


@pytest.mark.parametrize(
    ("family", "end"),
    [
        ("gemma", "thought\nHm.\n\nSo.<channel|>" + gemma_call("weather", "{city:'Oslo'}") + "<|tool_response>"),
        ("granite", f'So.\n<|tool_call|>[{{"name": "weather", "arguments": {OSLO}}}]<|end|><|start_of_role|>tool:'),
        ("phi", f'So.\n<|tool_call|>[{{"name": "weather", "arguments": {OSLO}}}]<|/tool_call|><|end|>[tool]'),
        ("ministral", f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]weather[ARGS]{OSLO}[tool]"),
    ],
)
def test_earlier_calls_are_written_as_the_model_wrote_them(text_for, family, end):
    messages = [USER, *called("Oslo", content="So.", reasoning_content="Hm.")]
    assert end + "Rain in Oslo." in text_for(family, messages, tools=TOOLS)
    assert "Météo." in text_for(family, [*messages, AGAIN], tools=TOOLS)


@pytest.mark.parametrize("family", ["xml", "gemma"])
def test_a_call_that_was_cut_short_can_be_sent_back(text_for, family):
    call, result = called("Oslo")
    call["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    assert '{"city": "Os' in text_for(family, [USER, call, result])


@pytest.mark.parametrize("family", FAMILIES)
def test_markers_in_messages_tools_and_arguments_stay_text(tokenizer_for, family):
    tokenizer, (_, special, plain) = tokenizer_for(family), FAMILIES[family]
    preparer = RequestPreparer(tokenizer)

    def added_tokens(text):
        call, result = called(text)
        tools = [{"type": "function", "function": {"name": "weather", "description": text}}]
        tokens = prompt(preparer, [said("user", text), call, result], tools)
        return [token for token in tokens if token >= tokenizer.find_token("<|start|>")]

    assert added_tokens("".join([*special, *plain, "<|end|>"])) == added_tokens("words")


@pytest.mark.full
def test_the_published_templates(text_for, subtests):
    """Every turn reaches the prompt, and a reply can follow."""
    families = {"gptoss": "harmony", "gemma": "gemma", "phi": "phi"} | dict.fromkeys(
        ["qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder", "qwen3_vl"], "xml"
    )
    for name in sorted(path.stem for path in template_folder().glob("*.jinja") if "training" not in path.stem):
        for family in (family for start, family in families.items() if name.startswith(start)):
            with subtests.test(name):
                template = real_template(name)
                test_turns.check_agents_turns(lambda *given, t=template, **body: text_for(*given, t, **body), family)
                for messages in test_prompts.WITH_CALLS:
                    text = text_for(family, messages, template, tools=TOOLS)
                    assert all(each["content"] in text for each in messages if each["role"] in ("user", "tool"))
                    assert "Météo." in text and text.count("Oslo") == 2
                    assert not text.endswith("<turn|>\n")
