"""What the syntaxes share: the naming of rules, an object's members, and a string's constraints."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from outrider.sampling.grammar.arguments.shapes import PATTERNS, Shapes
from outrider.sampling.grammar.arguments.strings import FORMATS, containing, without
from outrider.sampling.grammar.arguments.xml_values import type_of
from outrider.sampling.grammar.lark import literal, regex
from outrider.sampling.grammar.probe import UNSATISFIABLE, as_lark
from outrider.sampling.grammar.schema.document import Schema
from outrider.sampling.grammar.schema.rewriter import Rewriter
from outrider.sampling.grammar.unenforceable import Unenforceable

_OTHER_NAME = "/[A-Za-z0-9_.$@-]+/"  # of a property that the schema does not declare


@dataclass(frozen=True)
class Member:
    name: str
    schema: Any
    is_required: bool


class ArgumentRules(ABC):
    def __init__(self, rewriter: Rewriter, source: Schema, prefix: str) -> None:
        """`source` is the schema as it was sent. The names of all the rules begin with `prefix`."""
        self.lines: list[str] = []
        self._rewriter = rewriter
        self._source = source
        self._shapes = Shapes(rewriter)
        self._prefix = prefix
        self._num_names = 0
        self._names: dict[str, str] = {}  # by body

    def write_root(self) -> str:
        """Returns the expression for the arguments. It adds the rules that this uses to `lines`."""
        try:
            shapes = self._shapes.list_for(self._rewriter.root, "")  # A lenient rewriter may have dropped its type.
            objects = [shape for shape in shapes if shape.get("type", type_of(shape.get("const"))) == "object"]
            options = self._write_arguments(objects)
        except RecursionError:
            raise self._rewriter.refuse("", "it is nested too deeply") from None
        if not options:
            raise self._rewriter.refuse("", UNSATISFIABLE)
        return self._rule(" | ".join(options))

    @abstractmethod
    def _write_arguments(self, shapes: list[Schema]) -> list[str]:
        """Returns an expression for each shape that some text satisfies."""

    def _new_name(self) -> str:
        self._num_names += 1
        return f"{self._prefix}_{self._num_names}"

    def _rule(self, body: str, *, is_terminal: bool = False) -> str:
        if body not in self._names:
            name = self._names[body] = self._new_name().upper() if is_terminal else self._new_name()
            self.lines.append(f"{name}: {body}")
        return self._names[body]

    def _json(self, shape: Schema) -> str:
        return self._rule(as_lark(self._shapes.to_schema(shape), lenient=self._rewriter.lenient))

    def _string(self, shape: Schema, closing: str, path: str) -> str:
        """Returns the body of a terminal. The string cannot hold `closing`, since nothing escapes that."""
        parts = [without(closing)]
        if shape.keys() & {"minLength", "maxLength"}:
            parts.append(regex(f"(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})"))
        if "format" in shape:
            parts.append(regex(FORMATS[shape["format"]]))
        parts += filter(None, (self._pattern(pattern, "pattern", path) for pattern in shape.get(PATTERNS, ())))
        return f"({' & '.join(parts)})"

    def _pattern(self, pattern: str, keyword: str, path: str) -> str | None:
        try:
            return containing(pattern)
        except Unenforceable as error:
            self._rewriter.give_up({}, keyword, path, str(error))
            return None

    def _list_members(self, shape: Schema, path: str) -> tuple[list[Member], list[tuple[str, Any]]]:
        """Returns an object's named members, and for any others a terminal's body for their names and their schema."""
        required, declared = dict.fromkeys(shape.get("required", ())), shape.get("properties", {})
        patterns, rest = shape.get("patternProperties", {}), shape.get("additionalProperties", True)
        if patterns and (required or declared):
            self._rewriter.give_up({}, "patternProperties", path, "outside JSON, it cannot be beside named properties")
            patterns, rest = {}, True
        if shape.get("minProperties", 0) > len(required) or "maxProperties" in shape:
            keyword = "maxProperties" if "maxProperties" in shape else "minProperties"
            self._rewriter.give_up({}, keyword, path, "outside JSON, properties are not counted")
        members = [Member(name, declared.get(name, rest), name in required) for name in declared | required]
        others, taken = [], [literal(member.name) for member in members if member.name]
        for pattern, schema in patterns.items():
            if names := self._pattern(pattern, "patternProperties", path):
                others.append((f"({_OTHER_NAME} & {names})", schema))
                taken.append(names)
        if rest is not False:
            others.append((f"({_OTHER_NAME} & ~({' | '.join(taken)}))" if taken else _OTHER_NAME, rest))
        return members, others
