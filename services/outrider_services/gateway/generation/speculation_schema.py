"""The JSON schema of the `speculation` field, which the engine's `parse_speculation` checks."""

from typing import Any

from outrider.names import DOMAIN_PATTERN
from outrider.outputs import BASE_VERSION
from outrider.speculation_params import MAX_TREE_NODES, Verifier

_LENGTH = {"type": "integer", "minimum": 0, "maximum": MAX_TREE_NODES}
_KEYS: dict[str, tuple[dict[str, Any], str]] = {
    "drafter": ({"type": "string"}, "Use only this drafter, such as `model` or `lookup`."),
    "length": (_LENGTH, "Verify a chain of this many draft tokens in each step."),
    "tree": (
        {"type": "array", "items": _LENGTH | {"minimum": 1}, "maxItems": MAX_TREE_NODES},
        f"Verify a tree with this many children per node at each depth, and at most {MAX_TREE_NODES} nodes in all.",
    ),
    "verifier": (
        {"enum": [verifier.value for verifier in Verifier]},
        "The verification rule. Only with `coupled`, the default, does a seeded reply equal that of plain decoding.",
    ),
    "domain": ({"type": "string", "pattern": f"^{DOMAIN_PATTERN}$"}, "Use this domain's draft."),
    "version": (
        {"const": BASE_VERSION},
        "Draft with the weights that the server was started with. It cannot be combined with `domain`.",
    ),
}
_OBJECT = {
    "type": "object",
    "properties": {
        name: {"anyOf": [schema, {"type": "null"}], "description": description}
        for name, (schema, description) in _KEYS.items()
    },
    "additionalProperties": {"type": "null"},
}
SPECULATION_SCHEMA = {"anyOf": [{"enum": ["auto", "off"]}, _LENGTH, _OBJECT]}
