"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from outrider.sampling.grammar.unenforceable import Unenforceable

# Our one addition to the dialect. It becomes llguidance's %json where the grammar is compiled.
SCHEMA_DIRECTIVE = '%schema {"name": '
_ESCAPE_OR_DELIMITER = re.compile(r'\\.|[/"]', re.DOTALL)
_RESPELLED = {"/": r"\x2f", r"\/": r"\x2f", '"': r"\x22", r"\"": r"\x22"}


def json_value(schema: Mapping[str, Any], *, lenient: bool = False, name: str = "the schema") -> str:
    """A keyword that cannot be enforced fails the compilation, unless `lenient`. `name` is for that error."""
    return "%schema " + json.dumps({"name": name, "lenient": lenient, "schema": dict(schema)})


def arguments(schema: Mapping[str, Any], syntax: Literal["xml", "gemma"], *, lenient: bool, name: str) -> str:
    """Like `json_value`, for a tool's arguments in a syntax other than JSON."""
    return "%schema " + json.dumps({"name": name, "lenient": lenient, "schema": dict(schema), "syntax": syntax})


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    """`pattern` is in Rust's syntax. Its slashes and quotes are escaped, so it cannot end early or hold a directive."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise Unenforceable("it ends in the middle of an escape")
    return "/" + _ESCAPE_OR_DELIMITER.sub(lambda found: _RESPELLED.get(found[0], found[0]), pattern) + "/"
