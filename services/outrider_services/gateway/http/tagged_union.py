"""A field that holds one of several kinds of object, told apart by their `type`."""

from collections.abc import Collection
from functools import partial
from typing import Annotated, Any, Union, get_args

from pydantic import BeforeValidator, Discriminator, GetCoreSchemaHandler, GetPydanticSchema, Tag
from pydantic_core import CoreSchema, PydanticCustomError

from outrider.errors import shorten
from outrider.text.media import MEDIA_PARTS, TEXT_ONLY
from outrider_services.gateway.http.strict_body import UNION_TAG

_FILE_SOURCES = ("base64", "url")  # of an Anthropic document


def refuse_media(part: Any) -> None:
    if isinstance(part, dict) and (kind := part.get("type")) in (*MEDIA_PARTS, *_FILE_SOURCES):
        message = f"has the type {kind!r}, which is not supported: {TEXT_ONLY}"
        raise PydanticCustomError("unsupported_value", message)


def check_type(supported: Collection[str], content: Any) -> Any:
    refuse_media(content)
    if isinstance(content, dict) and isinstance(kind := content.get("type"), str) and kind not in supported:
        message = "has the type {kind}, which is not supported; the server takes {supported}"
        context = {"supported": ", ".join(supported), "kind": repr(shorten(kind))}
        raise PydanticCustomError("unsupported_value", message, context)
    return content


def _build_union(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    tags = {member: UNION_TAG + member.__name__ for member in get_args(union) or [union]}
    by_type = {name: tag for member, tag in tags.items() for name in get_args(member.model_fields["type"].annotation)}

    def find_tag(content: Any) -> str | None:
        """It gets the parsed object when that is serialised."""
        kind = content.get("type") if isinstance(content, dict) else getattr(content, "type", None)
        return by_type.get(kind) if isinstance(kind, str) else None

    members = tuple(Annotated[member, Tag(tag)] for member, tag in tags.items())
    message = f"must be an object whose type is one of {', '.join(by_type)}"
    discriminator = Discriminator(find_tag, custom_error_type="invalid_value", custom_error_message=message)
    checked = BeforeValidator(partial(check_type, by_type))
    return handler.generate_schema(Annotated[Union[members], discriminator, checked])  # noqa: UP007 (it takes a tuple)


BY_TYPE = GetPydanticSchema(_build_union)  # annotates a union of classes, or one class
