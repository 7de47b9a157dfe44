"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

# Our one addition to the dialect. It becomes llguidance's %json where the grammar is compiled.
SCHEMA_DIRECTIVE = '%schema {"name": '


def json_value(schema: Mapping[str, Any], *, lenient: bool = False, name: str = "the schema") -> str:
    """A keyword that cannot be enforced fails the compilation, unless `lenient`. `name` is for that error."""
    return "%schema " + json.dumps({"name": name, "lenient": lenient, "schema": dict(schema)})


def literal(text: str) -> str:
    return json.dumps(text)
