"""Replaces the keywords of one schema object that llguidance lacks. Each step changes the object in place."""

import math
from collections.abc import Callable
from decimal import Decimal
from itertools import combinations, permutations
from typing import Any

from outrider.sampling.grammar.regex.translation import as_one_pattern, as_patterns
from outrider.sampling.grammar.schema.document import Document, Schema
from outrider.sampling.grammar.schema.keywords import allows_anything, keep_assertions
from outrider.sampling.grammar.unenforceable import Unenforceable

_LARGEST = 2**63 - 1024  # llguidance holds a bound in a double, and then in 64 bits
_SMALLEST = 1e-20  # it spells a bound out, with one group for each digit
_LONGEST = 2**31 - 1
_MAX_DIVISOR = 100_000  # it searches the remainders
_MAX_SETS = 1024
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_HEX = "[0-9a-fA-F]"
_UUID_VERSIONS = {
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}
# llguidance checks formats in values only.
_KEY_FORMATS = _UUID_VERSIONS | {
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "date": r"^\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)$",
}
_NOT_SUPPORTED = "no grammar here can check it"


def _also(node: Schema, *members: Schema) -> None:
    node["allOf"] = [*node.get("allOf", ()), *members]


def _lower_bound(node: Schema, keyword: str, _: Document) -> None:
    """A bound that llguidance would round moves inwards."""
    bound, sign = node[keyword], 1 if keyword.lower().endswith("maximum") else -1
    inclusive = "maximum" if sign > 0 else "minimum"
    if isinstance(bound, bool):  # as in draft 4 and OpenAPI 3.0, where it changes the other keyword's meaning
        del node[keyword]
        if bound and inclusive in node:
            node[keyword] = node.pop(inclusive)
    elif 0 < abs(bound) < _SMALLEST:
        node[keyword] = 0 if bound * sign > 0 else -sign * _SMALLEST
    elif abs(bound) >= 2**53:
        if bound * sign < -_LARGEST:
            raise Unenforceable("it is beyond the range of 64-bit integers")
        exact = min(int(min(bound * sign, 2**63)) - (keyword != inclusive), _LARGEST)
        rounded = float(exact) if float(exact) <= exact else math.nextafter(float(exact), -math.inf)
        del node[keyword]
        node[inclusive] = sign * min(int(rounded), sign * node.get(inclusive, sign * _LARGEST))
        if rounded < 0:  # llguidance cannot count on from so far out
            node.setdefault("minimum" if sign > 0 else "maximum", -sign * _LARGEST)


def _lower_count(node: Schema, keyword: str, _: Document) -> None:
    count = min(node[keyword], _LONGEST) if keyword.startswith("max") else node[keyword]
    if not 0 <= count <= _LONGEST or count != int(count):
        raise Unenforceable(f"it must be a whole number from 0 to {_LONGEST}")
    node[keyword] = int(count)


def _check_divisor(node: Schema, keyword: str, _: Document) -> None:
    digits = format(Decimal(str(node[keyword])).normalize(), "f").replace(".", "").lstrip("0")
    if digits.isdigit() and digits.rstrip("0") != "1" and int(digits) > _MAX_DIVISOR:
        raise Unenforceable(f"its digits make a number above {_MAX_DIVISOR} that is not a power of ten")


def _check_constants(node: Schema, keyword: str, _: Document) -> None:
    waiting = [node[keyword]]
    while waiting:
        if isinstance(value := waiting.pop(), dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and (abs(value) > _LARGEST or float(value) != value):
            raise Unenforceable(f"the integer {value!s:.40} has more than 53 significant bits")


def _lower_format(node: Schema, keyword: str, _: Document) -> None:
    """JSON Schema makes a format an annotation, so one that is not known forbids nothing."""
    if (name := node[keyword]) not in _FORMATS:
        del node[keyword]
    if name in _UUID_VERSIONS:
        _also(node, {"pattern": _UUID_VERSIONS[name]})
    elif name == "ipvanyaddress":
        _also(node, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})


def _lower_pattern(node: Schema, keyword: str, _: Document) -> None:
    node[keyword], *others = as_patterns(node[keyword])
    if others:
        _also(node, *({"pattern": other} for other in others))


def _lower_tuple(node: Schema, keyword: str, _: Document) -> None:
    rest = node.pop("additionalItems", True)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], rest


def _lower_set(node: Schema, keyword: str, document: Document) -> None:
    """Lists every set of a few constants: in any order if those are few enough, and otherwise in the schema's."""
    if not node.pop(keyword) or node.get("maxItems", 2) <= 1:
        return
    values = None if node.keys() & {"prefixItems", "enum", "const"} else document.constants(node.get("items"))
    if values is not None and node.get("type") == "array":
        sizes = range(node.get("minItems", 0), min(node.get("maxItems", len(values)), len(values)) + 1)
        for count, choose in (math.perm, permutations), (math.comb, combinations):
            if len(sizes) <= _MAX_SETS.bit_length() and sum(count(len(values), size) for size in sizes) <= _MAX_SETS:
                node["enum"] = [list(chosen) for size in sizes for chosen in choose(values, size)]
                del node["items"]
                return
    raise Unenforceable("a grammar can keep items distinct only if they come from an enum of at most 10")


def _lower_names(node: Schema, keyword: str, document: Document) -> None:
    names = document.unwrap(node.pop(keyword))
    if not isinstance(names, dict | bool):
        raise Unenforceable("it does not refer to a schema")
    if names is True or (names is not False and keep_assertions(names) in ({}, {"type": "string"})):
        return
    declared, patterns = node.get("properties", {}), node.get("patternProperties", {})
    rest = node.get("additionalProperties", True)
    constants = [] if names is False else document.constants(names)
    if constants is not None and not patterns:
        # An enum of numbers stands for their digits, since JSON has no other keys than strings.
        keys = [str(key) for key in constants if type(key) in (str, int, float)]
        node["properties"] = {key: declared.get(key, rest) for key in keys}
    elif not declared and len(patterns) <= 1 and names is not False:
        conditions = [*patterns, *_conditions_on_names(keep_assertions(names))]
        if conditions == [*patterns]:
            return
        ahead = "^" + "".join(rf"(?=[\s\S]*(?:{condition}))" for condition in conditions)
        node["patternProperties"] = {ahead if conditions[1:] else conditions[0]: next(iter(patterns.values()), rest)}
    else:
        raise Unenforceable("it is combined with other rules for the same names")
    node["additionalProperties"] = False


def _conditions_on_names(names: Schema) -> list[str]:
    if unknown := names.keys() - {"type", "pattern", "format", "minLength", "maxLength"}:
        raise Unenforceable(f"it holds {min(unknown)}")
    pattern = names.get("pattern") or _KEY_FORMATS.get(str(names.get("format")))
    lengths = rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return [str(pattern)] * bool(pattern) + [lengths] * bool(names.keys() & {"minLength", "maxLength"})


def _lower_name_patterns(node: Schema, keyword: str, _: Document) -> None:
    node[keyword] = {as_one_pattern(pattern): value for pattern, value in node[keyword].items()}


def _drop_idle_count(node: Schema, keyword: str, _: Document) -> None:
    is_closed = node.get("additionalProperties") is False and not node.get("patternProperties")
    if is_closed and node[keyword] >= len(node.get("properties", ())):
        del node[keyword]


def _lower_not(node: Schema, keyword: str, _: Document) -> None:
    if allows_anything(forbidden := node.pop(keyword)):
        node["enum"] = []
    elif forbidden is not False:
        raise Unenforceable(_NOT_SUPPORTED)


def _lower_unevaluated(node: Schema, keyword: str, _: Document) -> None:
    plain = "items" if keyword == "unevaluatedItems" else "additionalProperties"
    if allows_anything(rest := node.pop(keyword)) or plain in node:
        return
    if node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        raise Unenforceable("it depends on which other schemas match")
    node[plain] = rest


def _drop_if_idle(node: Schema, keyword: str, _: Document) -> None:
    value: Any = node.pop(keyword)
    if keyword in ("then", "else"):
        is_idle = "if" not in node or allows_anything(value)
    elif keyword == "contains":
        is_idle = node.get("minContains") == 0 and "maxContains" not in node
    elif keyword.startswith("dependen"):
        is_idle = all(each == [] or allows_anything(each) for each in value.values())
    else:
        is_idle = keyword in ("if", "minContains", "maxContains")  # these act only through the keywords above
    if not is_idle:
        raise Unenforceable(_NOT_SUPPORTED)


_CONDITIONS = ["then", "else", "if", "contains", "minContains", "maxContains", "$dynamicRef", "$recursiveRef"]
# In the order in which they must run.
STEPS: dict[str, Callable[[Schema, str, Document], None]] = {
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _lower_bound),
    **{end + kind: _lower_count for end in ("min", "max") for kind in ("Length", "Items")},
    "multipleOf": _check_divisor,
    "format": _lower_format,
    "pattern": _lower_pattern,
    "items": _lower_tuple,
    "additionalItems": _lower_tuple,
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], _lower_unevaluated),
    "uniqueItems": _lower_set,
    **dict.fromkeys(["const", "enum"], _check_constants),
    "propertyNames": _lower_names,
    "patternProperties": _lower_name_patterns,
    "maxProperties": _drop_idle_count,
    "not": _lower_not,
    **dict.fromkeys([*_CONDITIONS, "dependencies", "dependentRequired", "dependentSchemas"], _drop_if_idle),
}
