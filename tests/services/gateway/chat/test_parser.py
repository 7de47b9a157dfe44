"""From a reply's text to its message, wherever the text is cut."""

import random

import pytest

from outrider_services.gateway.chat.markup import OutputFormat, Reasoning, ToolFormat
from outrider_services.gateway.chat.parser import MessageParser

NAMES = frozenset({"f", "g"})
HERMES = OutputFormat(Reasoning.POSSIBLE, ToolFormat.HERMES, NAMES)
LLAMA = OutputFormat(Reasoning.NONE, ToolFormat.LLAMA, NAMES)
MISTRAL = OutputFormat(Reasoning.POSSIBLE, ToolFormat.MISTRAL_LIST, NAMES, ("[THINK]", "[/THINK]"))
TRICKY = r'{"text": "} \" </tool_call> \\", "list": [{"é": 1}]}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse(markup, pieces):
    parser, reasoning, content, calls = MessageParser(markup), "", "", {}
    for index, piece in enumerate(pieces):
        delta = parser.feed(piece, is_last=index == len(pieces) - 1)
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            assert ("id" in call) == ("name" in call["function"]) == (call["index"] not in calls)
            name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
            calls[call["index"]] = name, arguments + call["function"]["arguments"]
    return reasoning, content, list(calls.values())


@pytest.mark.parametrize(
    ("markup", "text", "reasoning", "content", "calls"),
    [
        (HERMES, "<think>\nHm.\n</think>\n\nYes. ", "Hm.", "Yes. ", []),
        (HERMES, "<think>cut short </thi", "cut short </thi", "", []),
        (OutputFormat(Reasoning.BEGUN), "Hm.</think>Yes", "Hm.", "Yes", []),
        (HERMES, "Look:\n" + tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), "", "Look:", [("f", TRICKY)]),
        (
            HERMES,
            "<think>a <tool_call></think>" + "\n".join(tagged(f'{{"name":"{n}","arguments":{{}}}}') for n in "fg"),
            "a <tool_call>",
            "",
            [("f", "{}"), ("g", "{}")],
        ),
        (HERMES, tagged('{"arguments": {"a":1}, "name": "g"}') + " Done.", "", "Done.", [("g", '{"a": 1}')]),
        (HERMES, tagged('[{"name": "f", "arguments": {}}, {"name": "g"}]'), "", "", [("f", "{}"), ("g", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cut', "", "", [("f", '{"a": "cut')]),
        (LLAMA, f'{{"name": "f", "parameters": {TRICKY}}}; {{"name": "g"}}', "", "", [("f", TRICKY), ("g", "{}")]),
        (HERMES, tagged('{"name": "f", "arguments": {}, "id": 1}'), "", "", [("f", "{}")]),
        (HERMES, tagged('{"name": "f", "arguments": {}'), "", "", [("f", "{}")]),
        (LLAMA, '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", "", [("f", '{"a": 1}')]),
        (
            MISTRAL,
            f'So. [TOOL_CALLS] [{{"name": "f", "arguments": {TRICKY}, "id": "abcdefghi"}}, {{"name": "g"}}] Done.',
            "",
            "So.Done.",
            [("f", TRICKY), ("g", "{}")],
        ),
        (
            MISTRAL,
            f"[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{{}}",
            "Hm.",
            "",
            [("f", TRICKY), ("g", "{}")],
        ),
    ],
)
def test_every_cut_gives_one_message(markup, text, reasoning, content, calls):
    cuts = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    for pieces in (list(text), *cuts):
        assert parse(markup, pieces) == (reasoning, content, calls)


@pytest.mark.parametrize("markup", [OutputFormat(), HERMES, LLAMA, MISTRAL])
@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n<thin ice <tool_ca",
        "Say <think> and <tool_call> in words. \n",
        "a " + tagged('{"name": "unknown", "arguments": {}}'),
        tagged("{not json}") + tagged("[]") + tagged('{"name": '),
        ' {"name": "f", "age": 3} and more',
        "[" * 1000,
        'a [TOOL_CALLS] [{"name": "unknown"}] [TOOL_CALLS]unknown[ARGS]{} [TOOL_CALLS] [] [TOOL_CALLS]f',
    ],
)
def test_what_is_no_call_stays_content(markup, text):
    assert parse(markup, [text]) == parse(markup, [*text, ""]) == ("", text, [])


def test_arguments_are_passed_on_before_the_call_ends():
    delta = MessageParser(HERMES).feed('<tool_call>{"name": "f", "arguments": {"a": "so fa', is_last=False)
    assert delta.calls[0]["function"] == {"name": "f", "arguments": '{"a": "so fa'}


@pytest.mark.parametrize("markup", [HERMES, LLAMA, MISTRAL])
def test_random_replies_give_one_message_and_true_offsets(markup):
    call = '{"name": "f", "arguments": {'
    words = [*markup.markers, call, '{"name": "g"}', *' \n{}[]",;<\\f', "}}", "word"]
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(sorted(words), k=rng.randrange(14)))
        whole = parse(markup, [text])
        assert parse(markup, [*text, ""]) == whole
        finder, answer = MessageParser(markup), ""
        for character in [*text, ""]:
            settled = finder.num_settled
            for start, piece in finder.find_answer(character, is_last=not character):
                assert start >= settled
                assert text.startswith(piece, start)
                answer += piece
        assert "".join(answer.split()) == "".join(whole[1].split())


@pytest.mark.parametrize("markup", [HERMES, LLAMA, MISTRAL])
@pytest.mark.parametrize("start", ["", "a", "<think>a", "<tool_call>", '{"name": "', "[TOOL_CALLS]", '{"name": "g"}'])
def test_a_long_run_is_not_kept_in_the_buffer(markup, start):
    for character in " a[":
        parser = MessageParser(markup)
        for piece in (start, *character * 200):
            parser.feed(piece, is_last=False)
        assert len(parser._text._buffer) < 20
