"""Gemma 4's arguments: like JSON without spaces, but with bare keys, and strings between two <|"|> with no escapes."""

import json
import re
from typing import Any

from outrider.reply_format import GEMMA_QUOTE
from outrider.sampling.grammar.arguments.rules import ArgumentRules
from outrider.sampling.grammar.lark import literal
from outrider.sampling.grammar.schema.document import Schema
from outrider.sampling.grammar.schema.rewriter import Rewriter

_BARE_KEY = re.compile(r"""[^\s:,{}\[\]<"']([^:,{}\[\]<]*[^\s:,{}\[\]<])?""")
_QUOTE = literal(GEMMA_QUOTE)


class GemmaRules(ArgumentRules):
    def __init__(self, rewriter: Rewriter, source: Schema, prefix: str) -> None:
        super().__init__(rewriter, source, prefix)
        self._values: dict[str, str | None] = {}  # each schema's rule, by its JSON, so that one may hold itself

    def _write_arguments(self, shapes: list[Schema]) -> list[str]:
        return self._write_shapes(shapes, "")

    def _write_shapes(self, shapes: list[Schema], path: str) -> list[str]:
        return [option for shape in shapes if (option := self._write_shape(shape, path))]

    def _write_value(self, node: Any, path: str) -> str | None:
        if (key := json.dumps(node)) not in self._values:
            shapes = self._shapes.list_for(node, path)
            name = self._values[key] = self._new_name() if shapes else None
            if options := self._write_shapes(shapes, path):
                self.lines.append(f"{name}: {' | '.join(options)}")
            elif shapes:
                raise self._rewriter.refuse(path, f"no value of it can be written without {GEMMA_QUOTE}")
        return self._values[key]

    def _write_shape(self, shape: Schema, path: str) -> str | None:
        match shape:
            case {"const": value}:
                return None if json.dumps(GEMMA_QUOTE)[1:-1] in json.dumps(value) else literal(_spell(value))
            case {"type": "string"}:
                return self._rule(f"{_QUOTE} {self._string(shape, GEMMA_QUOTE, path)} {_QUOTE}", is_terminal=True)
            case {"type": "array"}:
                return self._write_array(shape, f"{path}[]")
            case {"type": "object"}:
                return self._write_object(shape, path)
        return self._json(shape)

    def _write_array(self, shape: Schema, path: str) -> str:
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        rest = self._write_value(shape.get("items", True), path)
        leading = []
        for schema in (shape.get("prefixItems") or [shape.get("items", True)])[:most]:
            if not (item := self._write_value(schema, path)):
                rest = None
                break
            leading.append(item)
        items = ""
        if leading and rest and most != len(leading):
            items = f'("," {rest}){{{max(0, least - len(leading))},{"" if most is None else most - len(leading)}}}'
        for index, item in reversed([*enumerate(leading)]):
            comma = '"," ' * bool(index)
            items = self._rule(f"{comma}{item} {items}") + "?" * (index >= least)
        return f'"[" {items} "]"'

    def _write_object(self, shape: Schema, path: str) -> str:
        """The keys are sorted, as the template writes them."""
        members, others = self._list_members(shape, path)
        repeated = []
        for names, schema in others:
            if value := self._write_value(schema, f"{path}.*"):
                key = self._rule(f'{names} ":"', is_terminal=True)
                repeated.append(f"{key} {value}")
        # Of the members from here to the end: `first` has at least one, and `later` has a comma before each.
        first, later, may_be_empty = "", "", True
        if repeated:
            other = self._rule(" | ".join(repeated))
            later = f'("," {other})*'
            first = f"{other} {later}"
        for member in sorted(members, key=lambda member: member.name.lower())[::-1]:
            if value := self._write_value(member.schema, f"{path}.{member.name[:100]}"):
                pair = f"{literal(_spell_key(member.name))} {value}"
                first = self._rule(f"{pair} {later}" + (f" | {first}" if first and not member.is_required else ""))
                later = self._rule(f'("," {pair}){"?" * (not member.is_required)} {later}')
                may_be_empty &= not member.is_required
        return f'"{{" ({first}){"?" * may_be_empty} "}}"' if first else '"{" "}"'


def _spell_key(name: str) -> str:
    return f"{name if _BARE_KEY.fullmatch(name) else _spell(name)}:"


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(_spell_key(key) + _spell(value[key]) for key in sorted(value, key=str.lower)) + "}"
    return f"[{','.join(map(_spell, value))}]" if isinstance(value, list) else json.dumps(value)
