"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

# With one spelling of white space, a model cannot pad for ever, and more tokens are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_value(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """A keyword that cannot be enforced fails the compilation, unless `lenient`."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": lenient}})


def literal(text: str) -> str:
    return json.dumps(text)
