"""Resolves a rewritten schema's references, unions and intersections into plain alternatives of one type each."""

import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from outrider.sampling.grammar.arguments.xml_values import type_of
from outrider.sampling.grammar.probe import UNSATISFIABLE, as_lark, find_error
from outrider.sampling.grammar.schema.document import Schema
from outrider.sampling.grammar.schema.keywords import keep_assertions
from outrider.sampling.grammar.schema.rewriter import DEFINITIONS, Rewriter

_TYPES = ("null", "boolean", "number", "integer", "string", "array", "object")
_COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")
_MAX_SHAPES = 1024
PATTERNS = "patterns"  # in place of `pattern`: a list, all of which the string must match


class Shapes:
    """A shape is `{"const": value}`, or a schema with one `type` and no combination at its top."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._bytes = LLTokenizer("byte")

    def list_for(self, node: Any, path: str) -> list[Schema]:
        shapes = []
        for merged in self._merge(node, path, ()):
            if "enum" in merged:
                shapes += [{"const": value} for value in merged["enum"] if self._fits(value, merged)]
                continue
            kinds = [kind for kind in merged["type"] if kind != "integer" or "number" not in merged["type"]]
            for shape in (keep_assertions(merged | {"type": kind}) for kind in kinds):
                if shape["type"] == "string" and PATTERNS in merged:
                    shape[PATTERNS] = merged[PATTERNS]
                if len(shape) == 1 or find_error(self.to_schema(shape), lenient=True) != UNSATISFIABLE:
                    shapes.append(shape)
        return shapes

    def to_schema(self, shape: Schema) -> Schema:
        """Returns a schema that llguidance takes."""
        schema = {key: value for key, value in shape.items() if key != PATTERNS}
        if PATTERNS in shape:
            schema["allOf"] = [{"pattern": pattern} for pattern in shape[PATTERNS]]
        return schema | {"$defs": self._rewriter.definitions} if DEFINITIONS in json.dumps(schema) else schema

    def _merge(self, node: Any, path: str, followed: tuple[str, ...]) -> list[Schema]:
        if isinstance(node, bool):
            return [{"type": list(_TYPES)}] * node
        unions = [[member] for member in node.get("allOf", ())]
        unions += [node[key] for key in ("anyOf", "oneOf") if key in node]  # llguidance has checked oneOf for overlap
        if reference := node.get("$ref"):
            if reference in followed:
                return []
            unions.append([self._rewriter.definitions[reference.removeprefix(DEFINITIONS)]])
            followed += (reference,)
        merged = [_normalise(node)]
        for union in unions:
            options = [shape for option in union for shape in self._merge(option, path, followed)]
            if len(merged) > 1 and len(merged) * len(options) > _MAX_SHAPES:
                raise self._rewriter.refuse(path, f"its unions combine in more than {_MAX_SHAPES} ways")
            pairs = (self._intersect(first, second, path) for first in merged for second in options)
            merged = [both for both in pairs if both["type"]]
        return merged

    def _intersect(self, first: Schema, second: Schema, path: str) -> Schema:
        both = first | second
        for key in [key for key in first if key in second and first[key] != second[key]]:
            ours, theirs = first[key], second[key]
            if key in ("type", "enum"):
                both[key] = [value for value in ours if value in theirs]
            elif key in ("required", PATTERNS):
                both[key] = [*ours, *theirs]
            elif key.startswith(("min", "exclusiveMin", "max", "exclusiveMax")):
                both[key] = (max if "min" in key.lower() else min)(ours, theirs)
            elif key in ("items", "additionalProperties"):
                both[key] = {"allOf": [ours, theirs]}
            elif key != "properties":
                self._rewriter.give_up(both, key, path, "two schemas that are combined both have it")
        if names := dict.fromkeys([*first.get("properties", ()), *second.get("properties", ())]):
            both["properties"] = {name: _both(_property(first, name), _property(second, name)) for name in names}
        return both

    def _fits(self, value: Any, merged: Schema) -> bool:
        if merged.keys() == {"type", "enum"}:
            is_whole = type_of(value) == "number" and value == int(value)
            return ("integer" if is_whole else type_of(value)) in merged["type"]
        matcher = LLMatcher(self._bytes, "start: " + as_lark(self.to_schema(merged | {"enum": [value]})), log_level=0)
        return not matcher.is_error()


def _normalise(node: Schema) -> Schema:
    own = {key: value for key, value in node.items() if key not in (*_COMBINATIONS, "const", "pattern")}
    stated = node.get("type", _TYPES)
    kinds = [stated] if isinstance(stated, str) else [*stated]
    own["type"] = [kind for kind in _TYPES if kind in kinds or (kind == "integer" and "number" in kinds)]
    if "const" in node:
        own["enum"] = [node["const"]] if node["const"] in node.get("enum", [node["const"]]) else []
    return own | {PATTERNS: [node["pattern"]]} if "pattern" in node else own


def _property(shape: Schema, name: str) -> Any:
    return shape.get("properties", {}).get(name, shape.get("additionalProperties", True))


def _both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else {"allOf": [first, second]}
