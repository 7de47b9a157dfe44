"""The base of every request body: no field that is known to change a reply is ignored, and errors name it."""

from functools import cache
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, to_json

from outrider.errors import RequestError, shorten
from outrider_services.gateway.http.unknown_fields import UnknownFields

UNION_TAG = "\0"  # begins the steps of an error's location that name a member of a union, and no field


class StrictObject(BaseModel):
    """A null counts as a field left out. A known field that is not implemented is rejected, unless it is neutral."""

    model_config = ConfigDict(strict=True, extra="forbid")
    # By field, the values that mean the same as leaving it out. A field with none is always rejected.
    neutral_values: ClassVar[dict[str, list[Any]]] = {}
    ignored_fields: ClassVar[tuple[str, ...]] = ()  # they have no bearing on the reply at any value, and are not kept
    alias_schemas: ClassVar[dict[str, Any]] = {}  # the JSON schemas of the further fields that `_normalise` reads

    @classmethod
    def _normalise(cls, content: Any) -> Any:
        """Returns the content with the other forms in which clients send this object converted to this one."""
        return content

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, content: Any, info: ValidationInfo) -> Any:
        if not isinstance(content := cls._normalise(content), dict):
            return content
        kept, known = {}, _field_names(cls)
        for name, value in content.items():
            if value is None or name in cls.ignored_fields or value in cls.neutral_values.get(name, ()):
                continue
            if name in known:
                kept[name] = value
            elif (hint := cls._reason_to_refuse(name, info)) is not None:
                context = {"field": shorten(name), "hint": hint}
                raise PydanticCustomError("unsupported_parameter", "is not supported{hint}", context)
        return kept

    @classmethod
    def _reason_to_refuse(cls, name: str, info: ValidationInfo) -> str | None:
        if name in cls.neutral_values:
            allowed = " or ".join(to_json(neutral).decode() for neutral in cls.neutral_values[name])
            return allowed and f", except as {allowed}"
        if info.context is None or name in cls.alias_schemas:  # `_normalise` leaves an alias that is malformed
            return ""
        unknown: UnknownFields = info.context
        return unknown.reason_to_refuse(info.field_name, name, _known_names(cls))

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Adds what `_drop_neutral_fields` lets in."""
        reference = handler(core_schema)
        schema = handler.resolve_ref_schema(reference)
        fields = schema["properties"]
        for name in [name for name in fields | cls.neutral_values if name not in schema.get("required", ())]:
            own = fields.get(name, {"anyOf": []})
            notes = {key: own.pop(key) for key in ("default", "description") if key in own}
            kinds = [kind for kind in own.get("anyOf", [own]) if kind != {"type": "null"}]
            fields[name] = {"anyOf": [*kinds, {"enum": [*cls.neutral_values.get(name, ()), None]}], **notes}
        fields |= {name: {} for name in cls.ignored_fields} | cls.alias_schemas
        schema.pop("additionalProperties")
        schema.pop("description", None)  # a docstring, written for those who read the code
        return reference

    @classmethod
    def parse(cls, content: dict[str, Any], unknown: UnknownFields | None = None) -> Self:
        """Unknown fields are left out and added to `unknown`. Without it, they are rejected."""
        try:
            return cls.model_validate(content, context=unknown)
        except ValidationError as error:
            raise _to_request_error(error) from None


class ModelBody(StrictObject):
    """The body of a request to the served model."""

    model: str | None = None


def documented(**keywords: Any) -> Any:
    """Puts a limit in the JSON schema only, for one that later code enforces with an error of its own."""
    return Field(json_schema_extra=keywords)


def leave_out(info: ValidationInfo, name: str, reason: str) -> None:
    """Treats a known part of the body like an unknown field, because clients send it without relying on it."""
    if info.context is None or info.context.reason_to_refuse(info.field_name, name, ()) is not None:
        raise PydanticCustomError("unsupported_value", reason)


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


@cache
def _known_names(model: type[StrictObject]) -> frozenset[str]:
    return _field_names(model).union(model.neutral_values, model.ignored_fields)


def _to_request_error(error: ValidationError) -> RequestError:
    first = error.errors(include_input=False)[0]
    path = [step for step in first["loc"] if step != "[key]" and not str(step).startswith(UNION_TAG)]
    if first["type"] == "unsupported_parameter":
        path.append(first["ctx"]["field"])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{shorten(step)}" for step in path).removeprefix(".")
    if first["type"] == "missing":
        return RequestError(f"{param} is required", param, "missing_required_parameter")
    if first["type"] in ("unsupported_parameter", "unsupported_value", "invalid_value"):
        return RequestError(f"{param} {first['msg']}", param, first["type"])
    reason = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    return RequestError(f"{param}: {reason}", param, "invalid_value")
