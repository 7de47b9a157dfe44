"""From a reply's text to its message, wherever the text is cut."""

import random
from itertools import pairwise

import pytest

from outrider.reply_format import GEMMA_THINK, HARMONY_THINK
from outrider.sampling.grammar.arguments.xml_values import find_argument_types
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode
from outrider_services.gateway.chat.parser import MessageParser
from outrider_services.gateway.chat.tool_formats.gemma import GemmaFormat
from outrider_services.gateway.chat.tool_formats.harmony import HarmonyFormat
from outrider_services.gateway.chat.tool_formats.hermes import HermesFormat
from outrider_services.gateway.chat.tool_formats.lists import GraniteFormat
from outrider_services.gateway.chat.tool_formats.llama import LlamaFormat
from outrider_services.gateway.chat.tool_formats.mistral import MistralListFormat
from outrider_services.gateway.chat.tool_formats.xml import XmlFormat
from outrider_services.gateway.events import ReasoningDelta, TextDelta, ToolArgumentsDelta, ToolCallStart
from tests.services.gateway.chat.families import ANALYSIS, FINAL, NEXT, gemma_call, harmony_call, xml_call

NAMES = frozenset({"f", "g"})
HERMES = OutputFormat(ReasoningMode.POSSIBLE, HermesFormat(), NAMES)
LLAMA = OutputFormat(ReasoningMode.NONE, LlamaFormat(), NAMES)
MISTRAL = OutputFormat(ReasoningMode.POSSIBLE, MistralListFormat(), NAMES, ("[THINK]", "[/THINK]"))
KINDS = {
    "s": {"type": "string"},
    "n": {"$ref": "#/$defs/n"},
    "maybe": {"type": ["string", "null"]},
    "b": {"enum": [True]},
}
TYPES = dict.fromkeys(NAMES, find_argument_types({"properties": KINDS, "$defs": {"n": {"type": "integer"}}}))
XML = OutputFormat(ReasoningMode.POSSIBLE, XmlFormat(), NAMES, argument_types=TYPES)
GEMMA = OutputFormat(ReasoningMode.POSSIBLE, GemmaFormat(), NAMES, GEMMA_THINK)
HARMONY = OutputFormat(ReasoningMode.POSSIBLE, HarmonyFormat(), NAMES, HARMONY_THINK)
GRANITE = OutputFormat(ReasoningMode.NONE, GraniteFormat(), NAMES)
FORMATS = [HERMES, LLAMA, MISTRAL, XML, GEMMA, HARMONY, GRANITE]
TRICKY = r'{"text": "} \" </tool_call> \\", "list": [{"é": 1}]}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse(output_format, pieces):
    parser, reasoning, content, calls = MessageParser(output_format), "", "", []
    for index, piece in enumerate(pieces):
        for event in parser.feed(piece, is_last=index == len(pieces) - 1):
            match event:
                case ReasoningDelta(text):
                    reasoning += text
                case TextDelta(text):
                    content += text
                case ToolCallStart(call_index, call_id, name):
                    assert call_id and call_index == len(calls)
                    calls.append((name, ""))
                case ToolArgumentsDelta(call_index, text):
                    assert call_index == len(calls) - 1
                    calls[-1] = calls[-1][0], calls[-1][1] + text
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("output_format", "text", "reasoning", "content", "calls"),
    [
        (HERMES, "<think>\nHm.\n</think>\n\nYes. ", "Hm.", "Yes. ", []),
        (HERMES, "<think>cut short </thi", "cut short </thi", "", []),
        (OutputFormat(ReasoningMode.BEGUN), "Hm.</think>Yes", "Hm.", "Yes", []),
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
        (HARMONY, f"{ANALYSIS}Hm.{NEXT}{FINAL}Say <|end|> so.<|end|>", "Hm.", "Say <|end|> so.", []),
        (HARMONY, f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}<|channel|>fin", "A\n\nB", "", []),
        (
            HARMONY,
            f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}" + harmony_call("f", f'{{"a": "{NEXT}"}}'),
            "Hm.",
            "Wait.",
            [("f", f'{{"a": "{NEXT}"}}')],
        ),
        (
            HARMONY,
            f" to=functions.f<|channel|>commentary json<|message|>{TRICKY}{NEXT}to=g{ANALYSIS}{{}}",
            "",
            "",
            [("f", TRICKY), ("g", "{}")],
        ),
        (HARMONY, harmony_call("unknown", "{}"), "", "{}", []),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
        (
            XML,
            f"<think>Hm.</think>So.\n{xml_call('f', s=5, n=5, maybe=None, b=True, other=[1])}\n{xml_call('g')}",
            "Hm.",
            "So.",
            [("f", '{"s": "5", "n": 5, "maybe": null, "b": true, "other": [1]}'), ("g", "{}")],
        ),
        (XML, xml_call("f", n="NaN", maybe=5, s=""), "", "", [("f", '{"n": "NaN", "maybe": "5", "s": ""}')]),
        (
            XML,
            xml_call("f", s='\n "é" </parameter>, </function></tool_call>\\\n'),
            "",
            "",
            [("f", r'{"s": "\n \"é\" </parameter>, </function></tool_call>\\\n"}')],
        ),
        (XML, xml_call("f", s="a").replace("</parameter>\n", ""), "", "", [("f", '{"s": "a"}')]),
        (XML, "<tool_call><function=f><parameter=s>cut", "", "", [("f", '{"s": "cut')]),
        (XML, xml_call("unknown", s=1), "", xml_call("unknown", s=1), []),
        (XML, "So.\n" + xml_call("f", n=1).removeprefix("<tool_call>"), "", "So.", [("f", '{"n": 1}')]),
        (XML, "Use <functional> or <function=h>.", "", "Use <functional> or <function=h>.", []),
        (
            XML,
            f"<think>A <tool_call> or <function=g>.\n{xml_call('f', n=1)}\n{xml_call('g')}\n</think>\n\nSo.",
            "A <tool_call> or <function=g>.",
            "So.",
            [("f", '{"n": 1}'), ("g", "{}")],
        ),
        (
            GEMMA,
            "<|channel>thought\nHm.\n<channel|>So."
            + gemma_call("f", """{a:[1.5,None,{b:true}],'c d':' "}<tool_call|>' x\n',e:{},}""")
            + gemma_call("g", '{ "a" : "\\"" , b:word}'),
            "Hm.",
            "So.",
            [
                ("f", r'{"a": [1.5, null, {"b": true}], "c d": " \"}<tool_call|><|\"|> x\n", "e": {}}'),
                ("g", r'{"a": "\"", "b": "word"}'),
            ],
        ),
        (GEMMA, "<|channel>thought\nHm." + gemma_call("g", "{}"), "Hm.", "", [("g", "{}")]),
        (GEMMA, "Yes.<|channel>thought\n<channel|><channel|>", "", "Yes.", []),
        (GEMMA, gemma_call("unknown", "{}"), "", gemma_call("unknown", "{}"), []),
        (GRANITE, '<tool_call>[{"arguments": {"a": 1}, "name": "f"}]', "", "", [("f", '{"a": 1}')]),
        (GRANITE, '[{"name": "g", "arguments": {}}]', "", "", [("g", "{}")]),
        (
            GRANITE,
            f'So. <|tool_call|>[{{"name": "f", "arguments": {TRICKY}}}, {{"name": "g"}}]<|/tool_call|>',
            "",
            "So.",
            [("f", TRICKY), ("g", "{}")],
        ),
    ],
)
def test_every_cut_gives_one_message(output_format, text, reasoning, content, calls):
    cuts = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    for pieces in (list(text), *cuts):
        assert parse(output_format, pieces) == (reasoning, content, calls)


@pytest.mark.parametrize("output_format", [OutputFormat(), *FORMATS])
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
def test_what_is_no_call_stays_content(output_format, text):
    assert parse(output_format, [text]) == parse(output_format, [*text, ""]) == ("", text, [])


def test_arguments_are_passed_on_before_the_call_ends():
    start, *deltas = MessageParser(HERMES).feed('<tool_call>{"name": "f", "arguments": {"a": "so fa', is_last=False)
    assert (start.name, "".join(delta.text for delta in deltas)) == ("f", '{"a": "so fa')


def test_events_come_in_the_order_of_the_text():
    events = MessageParser(HERMES).feed("<think>Hm.</think>So" + tagged('{"name": "g"}') + "Done.", is_last=True)
    kinds = [ReasoningDelta, TextDelta, ToolCallStart, ToolArgumentsDelta, TextDelta]
    assert [type(event) for event in events] == kinds


@pytest.mark.parametrize("output_format", FORMATS)
def test_random_replies_give_one_message_and_true_offsets(output_format):
    call = '{"name": "f", "arguments": {'
    words = [*output_format.markers, call, '{"name": "g"}', *' \n{}[]",;<\\f', "}}", "word"]
    words += {
        XML: ["<tool_call>", "<function=f>", "<tool_call><function=f>"] * 2
        + ["<parameter=s>", "<parameter=n>", "</parameter>", "</function>"] * 3,
        GEMMA: ["<|tool_call>call:f{", "<|channel>thought", '<|"|>', ":"] * 3,
        HARMONY: [ANALYSIS, FINAL, NEXT, harmony_call("f", "{"), "to="] * 3,
    }.get(output_format, [])
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(sorted(words), k=rng.randrange(14)))
        whole = parse(output_format, [text])
        assert parse(output_format, [*text, ""]) == whole
        cuts = sorted(rng.choices(range(len(text) + 1), k=3))
        assert parse(output_format, [text[start:end] for start, end in pairwise([0, *cuts, None])]) == whole
        finder, answer = MessageParser(output_format), ""
        for character in [*text, ""]:
            settled = finder.num_settled
            for start, piece in finder.find_answer(character, is_last=not character):
                assert start >= settled
                assert text.startswith(piece, start)
                answer += piece
        assert "".join(answer.split()) == "".join(whole[1].split())


@pytest.mark.parametrize("output_format", FORMATS)
@pytest.mark.parametrize(
    "start",
    [
        *["", "a", "<think>a", "<tool_call>", '{"name": "', "[TOOL_CALLS]", '{"name": "g"}'],
        *["<|channel|>", f"{FINAL}<|end|>", "<|tool_call>call:f{", "<tool_call><function=f><parameter=s></parameter>"],
    ],
)
def test_a_long_run_is_not_kept_in_the_buffer(output_format, start):
    for character in " a[":
        parser = MessageParser(output_format)
        for piece in (start, *character * 200):
            parser.feed(piece, is_last=False)
        assert len(parser._reply.scanner._buffer) < 20
