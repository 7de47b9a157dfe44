"""The grammars of the formats that are not Hermes', with the parser and a validator as the judges."""

import json
import random
import re

import jsonschema_rs
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from outrider import RequestError
from outrider.sampling.grammar.compiler import _LIMITS
from outrider.sampling.grammar.enforcement import expand_schemas
from outrider_services.gateway.chat.conversation import ToolDefinition
from outrider_services.gateway.chat.grammars import OutputConstraints, build_grammar
from outrider_services.gateway.chat.output_format import OutputFormat, ReasoningMode
from tests.engine.sampling.test_schemas import BEYOND_VALIDATORS, UNENFORCEABLE, WRITTEN
from tests.services.gateway.chat.families import ANALYSIS, FINAL, NEXT, gemma_call, harmony_call, xml_call
from tests.services.gateway.chat.test_parser import GEMMA, GRANITE, HARMONY, XML, parse

BYTES = LLTokenizer("byte")
COUNTED = ("pydantic/sized dict", "pydantic/sized enum dict")


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def text(**keywords):
    return {"type": "string", **keywords}


TREE = closed(tag={"enum": ["a", 1]}, kids={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1})
SCHEMAS = {
    "scalars": closed(
        word=text(minLength=2, maxLength=4),
        code=text(pattern=r"^\d{2}$|^x"),
        count={"type": "integer", "minimum": 3, "maximum": 40},
        flag={"type": "boolean"},
        unit={"type": "string", "enum": ["°C", "long one", "1", 2], "maxLength": 2},
    ),
    "unions": closed(
        a={"anyOf": [text(pattern="^[0-9.]{1,3}$"), {"type": "integer", "minimum": 7, "maximum": 9}]},
        b={"type": ["string", "null", "number"], "maxLength": 3},
        c={"enum": ["1", 2, None, "None", [1, "x"], {"k": False}]},
        d={"allOf": [text(minLength=1), text(maxLength=2)]},
        e={"oneOf": [closed(kind={"const": "p"}), closed(kind={"const": "q"}, n={"type": "null"})]},
    ),
    "nested": closed(
        tree={"$ref": "#/$defs/tree"},
        pair={"type": "array", "prefixItems": [{"type": "boolean"}, text(maxLength=1)], "items": False, "minItems": 1},
        few={"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3},
        **{"odd: key": closed(x={"const": 1}, y={"const": 2}, z={"const": 3}) | {"required": ["y"]}},
    )
    | {"$defs": {"tree": TREE}},
    "formats": closed(**{name: text(format=name) for name in ("date", "uuid", "ipv4", "ipv6")}),
    "long": closed(a={"type": ["string", "null", "integer"], "minLength": 20, "maxLength": 500}),
    "open": {"properties": {"a": {"const": 1}}, "required": ["b"], "additionalProperties": {"type": "boolean"}},
    "either": {"anyOf": [closed(a={"type": "boolean"}), closed(b=text(maxLength=1))]},
}


def compile_for(output_format, parameters, *, strict=True, **constraints):
    """Returns a matcher, and the format to parse its texts with."""
    tools = [ToolDefinition.of_function(name, None, parameters, strict) for name in ("f", "f_too")]
    calls = output_format.tool_format
    output_format = OutputFormat(
        *(constraints.pop("reasoning", output_format.reasoning), calls, frozenset({"f", "f_too"})),
        think_markers=output_format.think_markers,
        argument_types=calls.find_argument_types(tools),
    )
    grammar = expand_schemas(build_grammar(OutputConstraints(tools=tools, **constraints), output_format))
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=_LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, output_format


def allows(matcher, reply):
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(list(reply.encode())) == len(reply.encode()) and matcher.is_accepting()


def write_at_random(matcher, rng, start):
    """It favours the characters that end a value, or that could be mistaken for another type."""
    matcher, written = matcher.deep_copy(), bytearray(start.encode())
    assert matcher.consume_tokens(list(written))
    while not matcher.is_stopped():
        if len(written) > 600:
            return None
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), (written, matcher.get_error())
        if not (allowed := np.flatnonzero(mask[:255]).tolist()):
            break
        ends = [
            byte for end in (b"\n</parameter>", b'<|"|>') for byte in end if written.endswith(end[: end.rfind(byte)])
        ]
        weights = [500 if byte in ends else 60 if byte in b'"]},:>/1.' else 1 for byte in allowed]
        written += bytes(rng.choices(allowed, weights))
        matcher.consume_token(written[-1])
    return written.decode()


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize(("output_format", "start"), [(XML, "<tool_call>"), (GEMMA, "<|tool_call>")])
def test_whatever_the_grammar_allows_is_read_as_valid_arguments(output_format, start, name):
    matcher, output_format = compile_for(output_format, SCHEMAS[name], must_call=True, may_call_several=False)
    validator, rng = jsonschema_rs.validator_for(SCHEMAS[name], validate_formats=True), random.Random(0)
    seen = set()
    for reply in filter(None, (write_at_random(matcher, rng, start) for _ in range(8))):
        _, content, [(_, arguments)] = parse(output_format, [reply])
        validator.validate(json.loads(arguments))
        assert not content
        seen.add(arguments)
    assert len(seen) > 1


@pytest.mark.full
@pytest.mark.parametrize(("output_format", "start"), [(XML, "<tool_call>"), (GEMMA, "<|tool_call>")])
def test_the_schemas_that_libraries_write(output_format, start, subtests):
    rng = random.Random(0)
    for name, schema in WRITTEN.items():
        if name in UNENFORCEABLE or schema.get("type") != "object":
            continue
        with subtests.test(name):
            if output_format is GEMMA and name in COUNTED:
                with pytest.raises(RequestError, match="properties are not counted"):
                    compile_for(output_format, schema)
                continue
            matcher, typed_format = compile_for(output_format, schema, must_call=True, may_call_several=False)
            if (reply := write_at_random(matcher, rng, start)) and not re.search(BEYOND_VALIDATORS, name):
                [(_, arguments)] = parse(typed_format, [reply])[2]
                jsonschema_rs.validator_for(schema, validate_formats=False).validate(json.loads(arguments))


def test_values_are_spelled_as_the_templates_spell_them():
    schema = closed(z=text(), b={"type": "boolean"}, m={"type": ["string", "null"]}, o={"type": "object"})
    matcher, _ = compile_for(XML, schema)
    assert allows(matcher, xml_call("f", z='a "b"\n</function>', b=True, m=None, o='{"k": [1, 2]}'))
    assert allows(matcher, xml_call("f", z="", b="false", m="5", o="{}"))
    assert not allows(matcher, xml_call("f", z="", b="maybe", m="5", o="{}"))
    assert not allows(matcher, xml_call("f", z=""))
    matcher, _ = compile_for(XML, SCHEMAS["open"])
    assert [allows(matcher, xml_call("f", b=True, more=value)) for value in (False, 1)] == [True, False]
    matcher, _ = compile_for(GEMMA, schema)
    assert allows(matcher, gemma_call("f", """{b:true,m:null,o:{k:[1,'x',{}]},z:'a "b"\n}'}"""))
    assert not allows(matcher, gemma_call("f", "{b:'true',m:null,o:{},z:''}"))


CALLS = {
    "harmony": (HARMONY, f"{ANALYSIS}Hm.{NEXT}", lambda value: harmony_call("f", f'{{"a": {value}}}'), NEXT, FINAL),
    "recipient first": (
        HARMONY,
        "",
        lambda value: f' to=functions.f_too<|channel|>commentary json<|message|>{{"a": {value}}}',
        NEXT,
        FINAL,
    ),
    "xml": (XML, "<think>Hm.</think>\n\n", lambda value: xml_call("f", a=value), "\n", ""),
    "gemma": (GEMMA, "<|channel>thought\nHm.<channel|>", lambda value: gemma_call("f", f"{{a:{value}}}"), "", ""),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_choice_of_tool(name):
    output_format, thought, call, separator, final = CALLS[name]
    schema = closed(a={"type": "integer"})
    replies = [call(1), call(1) + separator + call(2), call("true"), f"{final}Words.", f"{final}[1]"]
    for constraints, expected in (
        ({}, [True, True, False, True, True]),
        ({"may_call_several": False}, [True, False, False, True, True]),
        ({"must_call": True}, [True, True, False, False, False]),
        ({"schema": {"type": "array"}}, [True, True, False, False, True]),
    ):
        matcher, _ = compile_for(output_format, schema, **constraints)
        for start in ("", thought):
            assert [allows(matcher, start + reply) for reply in replies] == expected, constraints


def test_a_strict_call_is_enforced_wherever_the_parser_would_find_one():
    listed = '[{"name": "f", "arguments": {"a": %s}}]'
    for output_format, reasoning, reply in (
        (GRANITE, ReasoningMode.NONE, listed),
        (GRANITE, ReasoningMode.NONE, "[1] So <tool_call>" + listed),
        (GRANITE, ReasoningMode.NONE, "<|tool_call|>" + listed),
        (XML, ReasoningMode.BEGUN, "Hm.\n" + xml_call("f", a="%s")),
        (XML, ReasoningMode.NONE, "So <functional>." + xml_call("f", a="%s").removeprefix("<tool_call>")),
        (GEMMA, ReasoningMode.BEGUN, "Hm." + gemma_call("f", "{a:%s}")),
        (HARMONY, ReasoningMode.NONE, f"So.{NEXT}" + harmony_call("f", '{"a": %s}')),
        (
            HARMONY,
            ReasoningMode.BEGUN,
            f"{NEXT}<|channel|>commentary<|message|>So.{NEXT}" + harmony_call("f", '{"a": %s}'),
        ),
    ):
        matcher, _ = compile_for(output_format, closed(a={"type": "integer"}), reasoning=reasoning)
        assert [allows(matcher, reply % value) for value in ("1", "true")] == [True, False], reply


@pytest.mark.parametrize("output_format", [XML, GEMMA])
def test_a_keyword_that_only_json_can_enforce_is_refused_if_the_tool_is_strict(output_format):
    schema = closed(a=text(pattern="(^a|b)c"))
    with pytest.raises(RequestError, match="in tool f, field a: pattern cannot be enforced: outside JSON"):
        compile_for(output_format, schema)
    matcher, _ = compile_for(output_format, schema, strict=False, must_call=True)
    assert allows(matcher, xml_call("f", a="x")) or allows(matcher, gemma_call("f", "{a:'x'}"))


@pytest.mark.parametrize("output_format", [XML, GEMMA])
def test_arguments_are_an_object_even_if_a_lenient_schema_loses_its_type(output_format):
    matcher, _ = compile_for(output_format, {"enum": [[], {"a": 1}], "$ref": "#"}, strict=False, must_call=True)
    assert allows(matcher, xml_call("f", a=1)) or allows(matcher, gemma_call("f", "{a:1}"))
    assert not allows(matcher, gemma_call("f", "[]"))
