"""The types of the values in an XML call. They have no quotes, so only the tool's schema tells 5 from "5".

The gateway's parser and the grammar both use this module, so that a value is read as the type that was enforced.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from outrider.sampling.grammar.schema.document import Document, Schema
from outrider.sampling.grammar.schema.keywords import properties_of, types_of
from outrider.sampling.grammar.unenforceable import Unenforceable

PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
Types: TypeAlias = frozenset[str]  # as JSON Schema names them; an integer counts as a number
ALL_TYPES: Types = frozenset(types_of({}))
ONLY_STRING: Types = frozenset({"string"})
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print earlier calls' values so.
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_MAX_DEPTH = 32  # of references and unions


@dataclass(frozen=True)
class ArgumentTypes:
    declared: dict[str, Types]
    others: Types = ALL_TYPES

    def of(self, name: str) -> Types:
        return self.declared.get(name, self.others)


def find_argument_types(schema: Schema) -> ArgumentTypes:
    """The time is linear in the schema's size."""
    finder, declared = _TypeFinder(schema), dict[str, Types]()
    for part in finder.list_combined(schema):
        for name, value in properties_of(part).items():
            declared[name] = declared.get(name, frozenset()) | finder.find(value)
    return ArgumentTypes(declared, finder.find(schema.get("additionalProperties")))


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def to_json(text: str, types: Types) -> str:
    """Text that is no value of its parameter's types becomes a string, which the tool can then refuse."""
    bare = text if "string" in types else text.strip()
    if bare == bare.strip():
        with suppress(ValueError, RecursionError):
            value = json.loads(bare := PYTHON_WORDS.get(bare, bare), parse_constant=_finite, parse_float=_finite)
            if type_of(value) in types - ONLY_STRING or "string" not in types:
                return bare
    return json.dumps(text, ensure_ascii=False)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has no such number")
    return number


class _TypeFinder:
    def __init__(self, root: Schema) -> None:
        self._document = Document(root)
        self._found: dict[int, Types] = {}  # by the identity of a part

    def find(self, part: Any, depth: int = 0) -> Types:
        if not isinstance(part, dict) or depth > _MAX_DEPTH:
            return ALL_TYPES
        if id(part) not in self._found:
            self._found[id(part)] = ALL_TYPES  # for a part that refers to itself
            types = frozenset(kind for kind in types_of(part) if isinstance(kind, str)) & ALL_TYPES or ALL_TYPES
            if isinstance(constants := [part["const"]] if "const" in part else part.get("enum"), list):
                types &= frozenset(map(type_of, constants))
            for options in self._list_unions(part):
                types &= frozenset().union(*(self.find(option, depth + 1) for option in options))
            self._found[id(part)] = types | {"null"} if part.get("nullable") is True else types
        return self._found[id(part)]

    def list_combined(self, root: Schema) -> list[Schema]:
        """Returns the root and every schema that it is combined with."""
        parts, seen = [root], {id(root)}
        for part in parts:  # which grows meanwhile
            for option in (option for options in self._list_unions(part) for option in options):
                if isinstance(option, dict) and id(option) not in seen:
                    seen.add(id(option))
                    parts.append(option)
        return parts

    def _list_unions(self, part: Schema) -> Iterator[list[Any]]:
        """A valid value matches one schema in each list."""
        if isinstance(part.get("$ref"), str):
            with suppress(Unenforceable):
                yield [self._document.resolve(part)]
        yield from (options for key in ("anyOf", "oneOf") if isinstance(options := part.get(key), list) and options)
        if isinstance(members := part.get("allOf"), list):
            yield from ([member] for member in members)
