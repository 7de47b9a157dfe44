"""The JSON schemas of the bodies and replies, with a description for each request field."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from outrider_services.gateway.http.strict_body import StrictObject
from outrider_services.gateway.spec.descriptions import describe_field

REFERENCE = "#/components/schemas/{model}"


class _Generator(GenerateJsonSchema):
    def __init__(self) -> None:
        super().__init__(ref_template=REFERENCE)
        self.models: dict[str, type[BaseModel]] = {}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        self.models[schema["cls"].__name__] = schema["cls"]
        return super().model_schema(schema)

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        """An integer's width is its format. As a maximum it would promise more than a context or vocabulary has."""
        described = super().int_schema(schema)
        for bits in 32, 64:
            if described.get("exclusiveMaximum") == (end := 2 ** (bits - 1)):
                bounds = {key: value for key, value in described.items() if value not in (end, -end)}
                return bounds | {"format": f"int{bits}"}
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_schemas(models: Iterable[type[BaseModel]]) -> dict[str, Any]:
    """Returns the schemas of these classes and of those inside them, by class name. No two may share a name."""
    generator = _Generator()
    _, definitions = generator.generate_definitions(
        [(model, "validation", model.__pydantic_core_schema__) for model in models]
    )
    schemas: dict[str, Any] = {str(name): schema for name, schema in definitions.items()}
    for name, model in generator.models.items():
        if issubclass(model, StrictObject):
            fields = schemas[name]["properties"]
            fields |= {field: describe_field(model, field) | schema for field, schema in fields.items()}
    return schemas
