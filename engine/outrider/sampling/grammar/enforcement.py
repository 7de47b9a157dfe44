"""Puts a grammar's schemas in a form that compiles, or says which keyword of which field stands in the way."""

import json
from collections import Counter
from itertools import groupby, takewhile
from typing import Any

from outrider.errors import RequestError
from outrider.sampling.grammar.arguments.gemma import GemmaRules
from outrider.sampling.grammar.arguments.xml import XmlRules
from outrider.sampling.grammar.lark import SCHEMA_DIRECTIVE
from outrider.sampling.grammar.probe import UNSATISFIABLE, as_lark, find_error
from outrider.sampling.grammar.schema.document import Schema
from outrider.sampling.grammar.schema.rewriter import DEFINITIONS, Rewriter

MAX_OPTIONAL_PROPERTIES = 1000  # the time of a mask grows with their square, and every stream waits for it
_COMBINATIONS = ("oneOf", "allOf", "anyOf", "$ref")
_SYNTAXES: dict[str, type[XmlRules | GemmaRules]] = {"xml": XmlRules, "gemma": GemmaRules}


def expand_schemas(grammar: str) -> str:
    pieces, more_rules, position = [], [], 0
    while (start := grammar.find(SCHEMA_DIRECTIVE, position)) >= 0:
        pieces.append(grammar[position:start])
        try:
            directive, position = json.JSONDecoder().raw_decode(grammar, grammar.index("{", start))
            rewriter = Rewriter(directive["schema"], directive["name"], lenient=directive["lenient"])
        except RecursionError:
            raise RequestError("a schema is nested too deeply", "grammar") from None
        _check_optional_properties(rewriter)
        _make_compile(rewriter)
        if syntax := directive.get("syntax"):
            rules = _SYNTAXES[syntax](rewriter, directive["schema"], f"schema_{start}")
            pieces.append(rules.write_root())
            more_rules += rules.lines
        else:
            pieces.append(as_lark(rewriter.root | {"$defs": rewriter.definitions}, lenient=rewriter.lenient))
    return "\n".join(["".join([*pieces, grammar[position:]]), *more_rules])


def _check_optional_properties(rewriter: Rewriter) -> None:
    for node, path in rewriter.nodes:
        options = [_follow(option, rewriter) for option in (*node.get("anyOf", ()), *node.get("oneOf", ()))]
        # Options stay possible together for as long as their required properties agree.
        together = Counter[str]()
        for option in options:
            together[_beginning(option)] += next(iter(_optional_runs(option)), 0)
        count = max([0, *together.values(), *_optional_runs(node)])
        if count > MAX_OPTIONAL_PROPERTIES:
            reason = f"{count} optional properties could come next at one point; the limit is {MAX_OPTIONAL_PROPERTIES}"
            raise rewriter.refuse(path, reason)


def _follow(node: Any, rewriter: Rewriter) -> Schema:
    if isinstance(node, dict) and "$ref" in node:
        node = rewriter.definitions[node["$ref"].removeprefix(DEFINITIONS)]
    return node if isinstance(node, dict) else {}


def _beginning(node: Schema) -> str:
    """The names and constants of the required properties that come first."""
    required = set(map(str, node.get("required", ())))
    leading = takewhile(lambda item: item[0] in required, node.get("properties", {}).items())
    return json.dumps(
        [(name, isinstance(part, dict) and part.get("const", part.get("enum"))) for name, part in leading]
    )


def _optional_runs(node: Schema) -> list[int]:
    """The lengths of the runs of optional properties between the required ones."""
    required = set(map(str, node.get("required", ())))
    runs = groupby(name in required for name in node.get("properties", ()))
    return [len(list(run)) for is_required, run in runs if not is_required]


def _make_compile(rewriter: Rewriter) -> None:
    def error_in(node: Schema) -> str | None:
        is_alone = DEFINITIONS not in json.dumps(node)
        return find_error(node if is_alone else node | {"$defs": rewriter.definitions}, lenient=rewriter.lenient)

    def repair(node: Schema, path: str, *, is_shallow: bool) -> None:
        """Gives up one keyword after another, until this object compiles."""
        tried = _without_children(node) if is_shallow else dict(node)
        # A part that no value satisfies does no harm where it is optional.
        while (cause := error_in(tried)) and (cause != UNSATISFIABLE or (whole == cause and tried.get("enum") != [])):
            suspects = sorted(tried if is_shallow else tried.keys() & _COMBINATIONS, key=_blame_order)
            cures = (key for key in suspects if error_in({k: v for k, v in tried.items() if k != key}) != cause)
            if (keyword := next(cures, suspects[0] if suspects else None)) is None:
                return
            rewriter.give_up(node, keyword, path, cause)
            tried = {key: value for key, value in tried.items() if key in node}

    # Each object's own keywords come first, since an error in one also shows in all that contain or refer to it.
    for is_shallow in (True, False):
        if (whole := error_in(rewriter.root)) is None:
            return
        for node, path in rewriter.nodes:
            if is_shallow or node.keys() & {"oneOf", "allOf"} or ("$ref" in node and len(node) > 1):
                repair(node, path, is_shallow=is_shallow)
    if whole := error_in(rewriter.root):
        raise rewriter.refuse("", whole)


def _without_children(node: Schema) -> Schema:
    bare = {keyword: value for keyword, value in node.items() if keyword not in _COMBINATIONS}
    for keyword in bare.keys() & {"properties", "patternProperties"}:
        bare[keyword] = dict.fromkeys(bare[keyword], True)
    for keyword in bare.keys() & {"items", "additionalProperties"}:
        bare[keyword] = bare[keyword] is not False
    return bare | ({"prefixItems": [True] * len(bare["prefixItems"])} if "prefixItems" in bare else {})


def _blame_order(keyword: str) -> tuple[bool, bool, str]:
    """Removing the type or the structure cures most errors, but is seldom their cause."""
    return keyword in ("type", "properties", "additionalProperties", "anyOf"), keyword != "oneOf", keyword
