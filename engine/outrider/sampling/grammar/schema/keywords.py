"""The keywords that can forbid a value. All others are annotations, and are dropped."""

from typing import Any

_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# By the type of value that they apply to, each with the Python types that it may hold.
_BY_TYPE: dict[str | None, dict[str, tuple[type, ...]]] = {
    None: {
        "type": (str, list),
        "const": (object,),
        **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf"], (list,)),
        **dict.fromkeys(["$ref", "$dynamicRef", "$recursiveRef"], (str,)),
        **dict.fromkeys(["not", "if", "then", "else"], _SCHEMA),
    },
    "number": dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], _NUMBER),
    "string": {"pattern": (str,), "format": (str,), "minLength": _NUMBER, "maxLength": _NUMBER},
    "array": {
        "items": (*_SCHEMA, list),
        "prefixItems": (list,),
        "uniqueItems": (bool,),
        **dict.fromkeys(["additionalItems", "unevaluatedItems", "contains"], _SCHEMA),
        **dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], _NUMBER),
    },
    "object": {
        "required": (list,),
        **dict.fromkeys(["properties", "patternProperties"], (dict,)),
        **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], (dict,)),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties", "propertyNames"], _SCHEMA),
        **dict.fromkeys(["minProperties", "maxProperties"], _NUMBER),
    },
}
ASSERTIONS = {keyword: shapes for keywords in _BY_TYPE.values() for keyword, shapes in keywords.items()}


def types_of(schema: dict[str, Any]) -> list[Any]:
    """The types that `type` allows. An integer counts as a number."""
    stated = schema.get("type") or ["null", "boolean", "number", "string", "array", "object"]
    return ["number" if kind == "integer" else kind for kind in (stated if isinstance(stated, list) else [stated])]


def properties_of(schema: dict[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def required_of(schema: dict[str, Any]) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


def keep_assertions(schema: dict[str, Any]) -> dict[str, Any]:
    """Also drops nulls, and keywords for a type that the value cannot have."""
    types = [None, *types_of(schema)]
    kept = {keyword for kind, keywords in _BY_TYPE.items() if kind in types for keyword in keywords}
    return {key: value for key, value in schema.items() if key in kept and (value is not None or key == "const")}


def allows_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and not keep_assertions(schema))
