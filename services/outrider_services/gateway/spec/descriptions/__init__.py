"""What each request field means. Types, limits and defaults come from the code, and are not repeated here.

A table is keyed by the name of the class that declares the field, so that its subclasses share the text.
"""

from dataclasses import fields
from typing import Any

from pydantic_core import to_json

from outrider.params import SamplingParams
from outrider_services.gateway.generation.field_tables import SYNONYMS, THINKING_SWITCHES
from outrider_services.gateway.generation.fields import SamplingBody
from outrider_services.gateway.http.strict_body import StrictObject
from outrider_services.gateway.spec.descriptions import admin, anthropic, openai, responses, shared

BY_CLASS = shared.BY_CLASS | openai.BY_CLASS | responses.BY_CLASS | anthropic.BY_CLASS | admin.BY_CLASS
KIND = "x-outrider-kind"  # of a field with no meaning of its own: synonym, hint or unsupported
_SAMPLING_DEFAULTS = {
    field.name: field.default for field in fields(SamplingParams) if isinstance(field.default, int | float | str)
}


def describe_field(model: type[StrictObject], name: str) -> dict[str, Any]:
    """Returns what to add to the field's schema. A field that has no text gets nothing, which a test finds."""
    declared = {field.alias or key: field for key, field in model.model_fields.items()}
    if name in model.ignored_fields:
        return {"description": "Accepted at any value, with no effect.", KIND: "hint"}
    if name in SYNONYMS and name in model.alias_schemas:
        return {"description": f"The same as `{SYNONYMS[name]}`.", KIND: "synonym"}
    if name not in declared and name not in model.alias_schemas:
        if model.neutral_values[name] == THINKING_SWITCHES.get(name):
            return {"description": "Another spelling of `reasoning.enabled`.", KIND: "synonym"}
        values = " or ".join(map(_as_code, model.neutral_values[name]))
        return {"description": f"Not supported{values and f', except as {values}'}.", KIND: "unsupported"}
    tables = [*(BY_CLASS.get(base.__name__, {}) for base in model.__mro__), shared.BY_NAME]
    text = next((table[name] for table in tables if name in table), None)
    if text and issubclass(model, SamplingBody) and name in _SAMPLING_DEFAULTS:
        text += f" The default is {_as_code(_SAMPLING_DEFAULTS[name])}."
    return {"description": text} if text else {}


def _as_code(value: object) -> str:
    return f"`{to_json(value).decode()}`"
