"""Asks llguidance about one schema. Only the subprocess of trial.py may do so, since a schema can crash it."""

import json
import re
from typing import Any

from llguidance import LLMatcher

# With one spelling of white space, a model cannot pad for ever, and more tokens are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
UNSATISFIABLE = "no value satisfies it"


def as_lark(schema: dict[str, Any], *, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}})


def find_error(schema: dict[str, Any], *, lenient: bool = False) -> str | None:
    """Returns why the schema does not compile, in one short line, or None if it does."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {as_lark(schema, lenient=lenient)}")
    if not is_error:
        return None
    reason = messages[0].partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    if reason.startswith("Unsatisfiable"):
        return UNSATISFIABLE
    if reason.startswith("oneOf"):
        return "a value could match several of its options; use anyOf, or give each option a constant tag"
    if cause := re.search(r"^error: (.*)", messages[0], re.MULTILINE):  # a pattern's error ends with its cause
        reason = cause[1]
    return reason[:200]
