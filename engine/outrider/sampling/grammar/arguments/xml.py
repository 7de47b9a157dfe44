"""Qwen's arguments: <parameter=NAME>, the value on its own lines, and </parameter>. All but strings are JSON."""

import json
from typing import Any

from outrider.sampling.grammar.arguments.rules import ArgumentRules
from outrider.sampling.grammar.arguments.strings import ANY_TEXT
from outrider.sampling.grammar.arguments.xml_values import (
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    PYTHON_WORDS,
    Types,
    find_argument_types,
    to_json,
)
from outrider.sampling.grammar.lark import literal
from outrider.sampling.grammar.schema.document import Schema

_END = f"\n{PARAMETER_CLOSE}\n"
_INTEGER = "/-?(0|[1-9][0-9]*)/"
_PYTHON_SPELLING = {word: spelling for spelling, word in PYTHON_WORDS.items()}
# The values of the types that one terminal can match.
_SIMPLE = {
    "null": '("null" | "None")',
    "boolean": '("true" | "false" | "True" | "False")',
    "integer": _INTEGER,
    "number": rf"({_INTEGER} /(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?/)",
}
_FIRST_CHARACTERS = {"object": '"{"', "array": '"["', "integer": "/[0-9-]/", "number": "/[0-9-]/"}
# All the text that the parser might read as a value of each type.
_READ_AS = _SIMPLE | {
    "number": rf"({_INTEGER} /(\.[0-9]+)?([eE][+-]?[0-9]+)?/)",
    "object": f'("{{" {ANY_TEXT} "}}")',
    "array": f'("[" {ANY_TEXT} "]")',
}


class XmlRules(ArgumentRules):
    def _write_arguments(self, shapes: list[Schema]) -> list[str]:
        self._types = find_argument_types(self._source)
        return [option for shape in shapes if (option := self._write_object(shape)) is not None]

    def _write_object(self, shape: Schema) -> str | None:
        if "const" in shape:
            properties = {name: {"const": value} for name, value in shape["const"].items()}
            shape = {"properties": properties, "required": [*properties], "additionalProperties": False}
        members, others = self._list_members(shape, "")
        parts = []
        for member in members:
            value = self._write_value(member.schema, self._types.of(member.name), f".{member.name[:100]}")
            if value and ">" not in member.name:
                opening = literal(f"{PARAMETER_OPEN}{member.name}>\n")
                parts.append(f"({opening} {value})" + "?" * (not member.is_required))
            elif member.is_required:
                return None
        repeated = []
        for names, schema in others:
            if value := self._write_value(schema, self._types.others, ".*"):
                opening = self._rule(rf'{literal(PARAMETER_OPEN)} {names} ">\n"', is_terminal=True)
                repeated.append(f"{opening} {value}")
        return " ".join(parts + [f"({' | '.join(repeated)})*"] * bool(repeated)) or '""'

    def _write_value(self, node: Any, types: Types, path: str) -> str | None:
        """Returns a rule for a value and its closing tag. `types` are those that the parser will try.

        The lexer stays with a string for as long as that can go on. So every other value is either one terminal with
        the tag in it, or begins with a character that the string may not begin with.
        """
        shapes = self._shapes.list_for(node, path)
        options: list[str] = []
        texts, reserved = [], [_READ_AS[kind] for kind in sorted(types) if kind != "string"]
        for shape in shapes:
            if "const" in shape:
                options += (literal(text + _END) for text in _spell(shape["const"], types))
            elif len(shape) == 1 and shape["type"] in _SIMPLE:
                texts.append(_SIMPLE[shape["type"]])
            elif shape["type"] != "string":
                options.append(f"{self._json(shape)} {literal(_END)}")
                reserved.append(f"({_FIRST_CHARACTERS[shape['type']]} {ANY_TEXT})")
        for shape in shapes:
            if shape.get("type") == "string":
                text = self._string(shape, PARAMETER_CLOSE, path)
                texts.append(f"({text} & ~({' | '.join(reserved)}))" if reserved else text)
        options += (self._rule(f"{text} {literal(_END)}", is_terminal=True) for text in texts)
        return self._rule(" | ".join(options)) if options else None


def _spell(value: Any, types: Types) -> list[str]:
    """Returns the texts that the parser reads as this value."""
    as_json = json.dumps(value, ensure_ascii=False)
    texts = [value] if isinstance(value, str) else [as_json, *filter(None, [_PYTHON_SPELLING.get(as_json)])]
    return [text for text in texts if PARAMETER_CLOSE not in text and to_json(text, types) == as_json]
