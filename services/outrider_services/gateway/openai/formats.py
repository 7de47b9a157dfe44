"""The fields that give an answer its form, in OpenAI's, vLLM's and llama.cpp's spellings."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError, from_json

from outrider.errors import RequestError
from outrider.sampling.grammar.answers import (
    MAX_CHOICES,
    MAX_GRAMMAR_CHARACTERS,
    MAX_REGEX_CHARACTERS,
    choice_rules,
    grammar_rules,
    regex_rules,
)
from outrider_services.gateway.generation.fields import MAX_GRAMMAR_BYTES
from outrider_services.gateway.http.strict_body import StrictObject, documented

_ANY_OBJECT = {"type": "object"}
_RULES = {"regex": regex_rules, "choice": choice_rules, "grammar": grammar_rules}


def _parse_schema(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    if len(schema) > MAX_GRAMMAR_BYTES:  # the limit on the body's values does not see into a string
        raise PydanticCustomError("invalid_value", f"holds more than {MAX_GRAMMAR_BYTES >> 10} KiB of schemas")
    try:
        return from_json(schema, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise PydanticCustomError("invalid_value", "is not valid JSON: {cause}", {"cause": str(error)}) from None


_Schema = Annotated[dict[str, Any], BeforeValidator(_parse_schema, json_schema_input_type=dict[str, Any] | str)]
_Choices = Annotated[list[str], Field(max_length=MAX_CHOICES, fail_fast=True), documented(minItems=1)]
_Regex = Annotated[str, documented(maxLength=MAX_REGEX_CHARACTERS)]
_Grammar = Annotated[str, documented(minLength=1, maxLength=MAX_GRAMMAR_CHARACTERS)]


class JsonSchema(StrictObject):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # the schema is enforced either way


class ResponseFormat(StrictObject):
    neutral_values: ClassVar = {"value": []}  # where TGI has the schema

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp has it

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.schema_ is not None:
            if self.type == "text" or self.json_schema:
                raise PydanticCustomError("invalid_value", 'has schema, which goes with neither json_schema nor "text"')
        elif (self.type == "json_schema") != (self.json_schema is not None):
            raise PydanticCustomError("invalid_value", 'needs json_schema if its type is "json_schema", and only then')
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return (self.schema_ or _ANY_OBJECT) if self.type == "json_object" else self.schema_


class StructuredOutputs(StrictObject):
    neutral_values: ClassVar = {
        "disable_additional_properties": [False],
        "whitespace_pattern": [""],
        "structural_tag": [],
    }
    ignored_fields: ClassVar = ("disable_any_whitespace", "disable_fallback")  # the white space in JSON is fixed

    json_: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: _Regex | None = None
    choice: _Choices | None = None
    grammar: _Grammar | None = None


class FormatFields(StrictObject):
    neutral_values: ClassVar = {"guided_regex": [""], "guided_choice": [[]], "guided_grammar": [""], "grammar": [""]}

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: _Regex | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Grammar | None = None
    json_schema: _Schema | None = None
    grammar: _Grammar | None = None

    def format_fields(self) -> dict[str, Any]:
        """Returns the fields of the generation request that say what form the answer has."""
        match [entry for entry in self._list_formats() if entry[2] is not None]:
            case [(first, _, _), (second, _, _), *_]:
                raise RequestError(f"{first} and {second} both give the answer a form; send one", second)
            case [(param, "json", schema)]:
                return {"response_format": schema, "format_param": param}
            case [(param, kind, given)]:
                return {"answer_rules": partial(_RULES[kind], given, param), "format_param": param}
        return {}

    def _list_formats(self) -> Iterator[tuple[str, str, Any]]:
        """Yields each field's name, kind and value."""
        yield "response_format", "json", self.response_format and self.response_format.required_schema
        if outputs := self.structured_outputs:
            yield "structured_outputs.json", "json", outputs.json_
            yield "structured_outputs.json_object", "json", _ANY_OBJECT if outputs.json_object else None
            yield from ((f"structured_outputs.{kind}", kind, getattr(outputs, kind)) for kind in _RULES)
        yield from ((f"guided_{kind}", kind, getattr(self, f"guided_{kind}")) for kind in ("json", *_RULES))
        yield "json_schema", "json", self.json_schema
        yield "grammar", "grammar", self.grammar
