"""Schemas as libraries write them compile, and what is enforced is exact.

schemas.jsonl is the output of pydantic 2.14, zod 3 (through zod-to-json-schema 3.25), zod 4.6 and the openai SDKs'
helpers. Most of its schemas are an object whose one field, `v`, has the type that is named.
"""

import json
import random
import re
from functools import cache
from itertools import product
from pathlib import Path

import jsonschema_rs
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from outrider.errors import RequestError
from outrider.sampling.grammar.compiler import _LIMITS
from outrider.sampling.grammar.enforcement import expand_schemas
from outrider.sampling.grammar.lark import json_value

ROWS = map(json.loads, Path(__file__).with_name("schemas.jsonl").read_text(encoding="utf-8").splitlines())
WRITTEN = {row["name"]: row["schema"] for row in ROWS}
UNENFORCEABLE = {
    "pydantic/set": "uniqueItems",
    "pydantic/strset": "uniqueItems",
    "zod 3/set": "uniqueItems",
    "zod 3/backref": "back-reference",
    "zod 3/cidr": "no value satisfies it",  # it asks for an address of both versions at once
}
# A validator cannot read these, or reads them otherwise than their libraries mean them. The samples below cover them.
BEYOND_VALIDATORS = "int enum keys|union intersection|3/shared|braces|slash|3/base64$|openapi/range|nulli|nulla|/word"
BYTES = LLTokenizer("byte")


def compile_schema(schema, *, lenient=False):
    grammar = expand_schemas(f"start: {json_value(schema, lenient=lenient, name='tool f')}")
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=_LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


@cache
def compile_written(name):
    return compile_schema(WRITTEN[name], lenient=name in UNENFORCEABLE)


def allows(matcher, value):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(json.dumps(value, ensure_ascii=False).encode())) and matcher.is_accepting()


def write_at_random(matcher, rng):
    """None if it runs long."""
    matcher, text = matcher.deep_copy(), bytearray()
    while not matcher.is_accepting() and len(text) < 300:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:256]
        assert not matcher.is_error(), matcher.get_error()
        closers = [byte for byte in b'"}],@.' if mask[byte]]
        text.append(rng.choice(closers if closers and rng.random() < 0.4 else np.flatnonzero(mask).tolist()))
        matcher.consume_token(text[-1])
    return text.decode() if matcher.is_accepting() else None


def field(schema, **others):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], **others}


def test_every_written_schema_compiles_and_yields_only_valid_values():
    rng, num_checked = random.Random(0), 0
    for name, schema in WRITTEN.items():
        texts = [write_at_random(compile_written(name), rng) for _ in range(3)]
        if name not in UNENFORCEABLE and not re.search(BEYOND_VALIDATORS, name):
            validator = jsonschema_rs.validator_for(schema, validate_formats=False)
            for text in filter(None, texts):
                # The validator has no numbers beyond a double, and reads \s and . as JavaScript does, not Rust.
                if not re.search(r"\d[eE][+-]?\d{3}|\x85|\u2028|\u2029|\\r|\\u000[dD]", text):
                    assert validator.is_valid(json.loads(text)), (name, text)
                    num_checked += 1
    assert num_checked > 2 * len(WRITTEN)


@pytest.mark.parametrize(("name", "cause"), UNENFORCEABLE.items())
def test_what_cannot_be_enforced_is_named(name, cause):
    with pytest.raises(RequestError, match=f"in tool f, field v: .*{cause}"):
        compile_schema(WRITTEN[name])


CAT, DOG = {"kind": "cat", "lives": 1}, {"kind": "dog", "bark": True}
UUID = "123e4567-e89b-42d3-a456-426614174000"
SAMPLES = [
    ("pydantic/enum keys", [{}, {"green": True}, {"red": True, "green": False}], [{"blue": True}, {"red": 1}]),
    ("pydantic/int enum keys", [{"1": True}], [{"3": True}]),
    ("pydantic/sized enum dict", [{"green": 1}], [{}]),
    ("pydantic/uuid keys", [{UUID: 1}], [{"a": 1}]),
    ("pydantic/date keys", [{"2024-01-31": 1}], [{"2024-04-31": 1}]),
    ("pydantic/short keys", [{"abc": 1}], [{"abcd": 1}]),
    ("pydantic/path", ["/a b"], [1]),
    ("pydantic/uuid4", [UUID], [UUID.replace("-4", "-1", 1)]),
    ("pydantic/ip", ["10.0.0.1", "::1"], ["a"]),
    ("pydantic/enumset", [[], ["green", "red"]], [["red", "red"], ["blue"]]),
    ("pydantic/set", [[1, 2]], [["a"]]),
    ("pydantic/tagged", [CAT, {"kind": "dog"}], [{}, {"lives": 1}, {"kind": "dog", "bark": 1}]),
    ("pydantic/callable tagged", [DOG], [{}]),
    ("pydantic/optional tagged", [None, CAT], [{}]),
    ("pydantic/expr", [{"args": [{"op": "add", "args": [{"op": "num", "n": 1}]}]}], [{"args": [{"n": 1}]}]),
    ("pydantic/i64", [0, -(2**62), 2**62], [2**63, -(2**63) - 1]),
    ("pydantic/word", ["ab c"], [" a"]),
    ("pydantic/ahead", ["ax", "é"], ["xa", ""]),
    ("zod 3/password", ["abcdefg1"], ["abcdefgh", "12345678", "a1"]),
    ("zod 3/behind", ["a.b", ""], ["a."]),
    ("zod 3/braces", ["{a\nb}"], ["a}"]),
    ("zod 3/backref", ["ab"], [1]),
    ("zod 3/rest", [["a", 1, 2]], [["a", "b"], []]),
    ("zod 3/undef", ["a"], [None]),
    ("zod 3/never", [{}], [{"a": 1}]),
    ("zod 3/shared", [{"a b": {"a": ""}, "y": {"a": ""}}], [{"a b": {"a": ""}, "y": {}}]),
    ("zod 3/union intersection", [{"a": 1} | CAT], [CAT, {"a": ""} | CAT, {"a": 1} | CAT | {"b": 1}]),
    ("zod 3 openai/nullable", [None, "a"], [1]),
    ("zod 3 openapi/range", [0.5], [0, 1]),
    ("zod 4/int", [2**53 - 1, 1 - 2**53], [2**53, 0.5]),
    ("zod 4/float64", [-1.5, 10**15], ["1"]),
    ("zod 4/enum record", [{"a": 1, "b": 2}], [{"a": 1}, {"a": 1, "b": 2, "c": 3}]),
    ("zod 4/number record", [{"-1.5": ""}], [{"a": ""}]),
    ("zod 4/json", [{"a": [None, {"b": 1}]}], []),
    ("zod 4/duration", ["P1Y2M", "PT1H", "P3W"], ["P", "PT", "P1Y3W"]),
    ("zod 4/hostname", ["a.example"], ["-a", "a." * 127 + "a"]),
    ("zod 4/emoji", ["😀"], ["1", "a"]),
]


@pytest.mark.parametrize(("name", "good", "bad"), SAMPLES, ids=[name for name, *_ in SAMPLES])
def test_samples(name, good, bad):
    assert [value for value in good + bad if allows(compile_written(name), {"v": value})] == good


CLOSED = [{"type": "object", "properties": {n: {}}, "required": [n], "additionalProperties": False} for n in "ab"]

OPEN = [{"type": "object", "properties": {n: {}}, "required": [n]} for n in "ab"]


def set_of(items):
    return {"type": "array", "items": items, "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"allOf": CLOSED}, [{"a": 1, "b": 2}], [{"a": 1}, {"a": 1, "b": 2, "c": 3}]),
        ({"allOf": [CLOSED[0], {"properties": {"b": {}}}]}, [{"a": 1}], [{"a": 1, "b": 2}]),
        ({"oneOf": OPEN}, [{"a": 1}, {"b": 1, "c": 1}], [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {}]),
        ({"oneOf": [{"type": "string"}, {"$ref": "#"}]}, ["a", {"v": {"v": "a"}}], [1, {}]),
        (set_of({"anyOf": [{"enum": ["a"]}, {"type": "null"}]}), [["a", None]], [[None, None]]),
        (set_of({"type": "integer", "minimum": 0, "maximum": 6}), [[0, 6]], [[1, 1], [7]]),
        ({"propertyNames": {"enum": [0.5, 1.5]}}, [{"1.5": 1}], [{"1": 1}]),
        ({"type": "integer", "maximum": 10**18 - 1}, [10**17], [10**18]),
        ({"type": "integer", "exclusiveMinimum": 10**18}, [2 * 10**18], [10**18]),
        ({"type": "integer", "maximum": -(10**18)}, [-(10**18)], [0]),
        ({"type": "number", "minimum": 5e-324}, [0.5], [0]),
        ({"type": "string", "minLength": 1.0, "maxLength": 2**53 - 1}, ["a"], [""]),
        ({"type": "number", "minimum": -float("inf"), "maximum": 1}, [-5], [2]),
        ({"items": {"enum": [*"abcdefghij"]}, "type": "array", "uniqueItems": True}, [["a", "j"]], [["a", "a"]]),
        ({"type": "array", "uniqueItems": False, "contains": {}, "minContains": 0}, [[1, 1]], [1]),
        ({"type": "string", "uniqueItems": True, "if": {"const": "a"}, "not": False, "enum": None}, ["a"], [1]),
        ({"properties": {"not": {"const": {"format": "x"}}}}, [{"not": {"format": "x"}}], [{"not": {}}]),
        ({"properties": {"a": {}}, "unevaluatedProperties": False, "dependentRequired": {}}, [{"a": 1}], [{"b": 1}]),
        ({"$id": "urn:a", "items": {"$ref": "#n"}, "$defs": {"n": {"$anchor": "n", "const": 1}}}, [[1]], [[2]]),
        ({"propertyNames": {"pattern": "^(?!_)", "maxLength": 2}}, [{"a_": 1}], [{"_": 1}, {"abc": 1}]),
    ],
)
def test_other_spellings(schema, good, bad):
    matcher = compile_schema(field(schema))
    assert [value for value in good + bad if allows(matcher, {"v": value})] == good


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "string", "pattern": "(a"}, "pattern"),
        ({"type": "string", "pattern": r"(?<!ab)c"}, "pattern"),
        ({"type": "str"}, "type"),
        ({"type": "object", "required": True}, "required"),
        ({"type": "integer", "multipleOf": 10**10}, "multipleOf"),
        ({"type": "integer", "multipleOf": 86_400_000}, "multipleOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "maximum"),
        ({"const": 2**53 + 1}, "const"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"not": {"const": 1}}, "not"),
        ({"if": {"const": 1}, "then": False}, "then"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [OPEN[0], {"type": "object", "properties": {"b": {}}}]}, "oneOf"),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
    ],
)
def test_one_keyword_is_refused_by_name_or_alone_left_to_the_model(schema, keyword):
    properties = {"n": {"enum": [1]}, "list": {"type": "array", "items": field(schema), "minItems": 1}}
    whole = {"type": "object", "properties": properties, "required": ["n", "list"]}
    with pytest.raises(RequestError, match=rf"in tool f, field list\[\]\.v: {keyword} cannot be enforced: \S"):
        compile_schema(whole)
    matcher = compile_schema(whole, lenient=True)
    assert any(allows(matcher, {"n": 1, "list": [{"v": value}]}) for value in ("a", 2, {}))
    assert not any(allows(matcher, {"n": 2, "list": [{"v": value}]}) for value in ("a", 2, {}))


def test_optional_properties_work_up_to_their_limit():
    def optional(count):
        return {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(count)}}

    assert allows(compile_schema(optional(1000)), {"p0": 0, "p1": 1, "p999": 2})
    tagged = [optional(600) | {"required": ["kind"]} for _ in range(2)]
    for kind, option in enumerate(tagged):
        option["properties"] = {"kind": {"const": kind}} | option["properties"]
    assert allows(compile_schema({"anyOf": tagged}), {"kind": 1, "p0": 0, "p599": 1})
    for schema in (optional(1001), {"anyOf": [optional(600), optional(401)]}):
        with pytest.raises(RequestError, match=r"field v: 1001 optional properties .* the limit is 1000"):
            compile_schema(field(schema))


def test_a_string_under_several_patterns_does_not_run_out_of_fuel_in_a_large_vocabulary():
    rng = random.Random(0)
    words = {bytes(rng.choices(range(32, 127), k=rng.randint(2, 12))) for _ in range(30_000)}
    ranks = {word: rank for rank, word in enumerate([*(bytes([byte]) for byte in range(256)), *sorted(words)])}
    end = {"special_tokens": {"</s>": len(ranks)}, "eos_token": len(ranks)}
    schema = {"type": "string", "pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[^\w\s]).{8,64}$"}
    grammar = expand_schemas(f"start: {json_value(schema)}")
    matcher = LLMatcher(LLTokenizer.from_tiktoken(encoder=ranks, pattern=".", **end), grammar, limits=_LIMITS)
    for byte in b'"Hello, world 12"':
        matcher.compute_bitmask()
        assert matcher.consume_token(byte), matcher.get_error()


def test_patterns_with_lookaround_match_what_python_matches():
    rng = random.Random(0)

    def draw(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(["a", "a", "b", "b", " ", ".", r"\w", "[^a]", "^", "$", r"\b", "(?<!a)", "(?<=b)"])
        form = rng.choice(["%s%s", "%s%s", "(?:%s|%s)", "(%s)*%s", "(%s){1,2}%s", "(?=%s)%s", "(?!%s)%s", "%s(?!%s)"])
        return form % (draw(depth - 1), draw(depth - 1))

    texts = ["".join(letters) for length in range(4) for letters in product("ab ", repeat=length)]
    for pattern in (rng.choice(["", "^"]) + draw(3) + rng.choice(["", "$"]) for _ in range(60)):
        matcher = compile_schema({"type": ["string", "null"], "pattern": pattern})
        assert [t for t in texts if allows(matcher, t)] == [t for t in texts if re.search(pattern, t)], pattern


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (  # an email address, in zod 4.0
            r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
            ["a.b@c.de", ".a@c.de", "a..b@c.de", "a@c"],
        ),
        (  # a Decimal with max_digits, in pydantic 2.12
            r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            ["1.50", "-.5", "+", ".", ""],
        ),
    ],
)
def test_patterns_of_other_releases(pattern, texts):
    matcher = compile_schema({"type": "string", "pattern": pattern})
    assert [allows(matcher, text) for text in texts] == [bool(re.search(pattern, text)) for text in texts]
