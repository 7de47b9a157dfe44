"""Writes the OpenAPI document as a page: types and limits in words, and a curl command for each example."""

import json
import re
import shlex
from collections.abc import Iterator
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment
from markupsafe import Markup, escape

from outrider_services.gateway.spec.descriptions import KIND
from outrider_services.gateway.spec.routes import BYTES, JSON

Schema = dict[str, Any]
_DEFAULT_URL = "http://127.0.0.1:8000/"  # the page's script replaces it with the address that the reader used
_SIZES = {"Length": "characters", "Items": "items", "Properties": "entries"}


def render_page(document: dict[str, Any], root: str) -> str:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"type": _name_type, "prose": _mark_code, "code": _as_code}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    schemas, groups, bodies = document["components"]["schemas"], dict[str, list[Any]](), set()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = operation | {"method": method.upper(), "path": path}
            if body := operation.get("requestBody", {}).get("content", {}).get(JSON):
                bodies.add(name := _name_of(body["schema"]))
                route["body"] = schemas[name]
            route["command"] = _write_command(route, body)
            groups.setdefault(operation["tags"][0], []).append(route)
    objects = {name: schema for name, schema in schemas.items() if name not in bodies}
    helpers = {"inner_objects": _find_inner_objects, "other_fields": _group_other_fields, "KIND": KIND}
    return template.render(document, root=root, url=_DEFAULT_URL, groups=groups, objects=objects, **helpers)


def _write_command(route: dict[str, Any], body: dict[str, Any] | None) -> Markup | None:
    """A route with a parameter in its path has no command that would work as it stands."""
    if "{" in route["path"] or (body and "example" not in body):
        return None
    options = [f'-H "Authorization: Bearer $OUTRIDER_{key.upper()}"' for keys in route["security"] for key in keys]
    if body:
        options += [f'-H "Content-Type: {JSON}"', f"-d {shlex.quote(json.dumps(body['example']))}"]
    elif file := route.get("requestBody", {}).get("content", {}).get(BYTES):
        options.append(f"--data-binary {shlex.quote(file['example'])}")
    elif route["method"] != "GET":
        options.append(f"-X {route['method']}")
    url = Markup('<span class="url">{}</span>{}').format(_DEFAULT_URL, route["path"].removeprefix("/"))
    if query := {each["name"]: each["example"] for each in route["parameters"] if "example" in each}:
        url = Markup("'{}?{}'").format(url, urlencode(query))
    return Markup(" \\\n  ").join([Markup("curl {}").format(url), *options])


def _name_type(schema: Schema) -> Markup:
    """A null is left out, since every optional field takes one."""
    names = [name for option in _list_options(schema) for name in _name_option(option)]
    return Markup(" or ").join(dict.fromkeys(names)) or Markup("null")


def _list_options(schema: Schema) -> list[Schema]:
    if "contentSchema" in schema:
        return _list_options(schema["contentSchema"])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return [inner for option in options for inner in _list_options(option)]
    return [schema]


def _name_option(schema: Schema) -> Iterator[Markup]:
    if "$ref" in schema:
        yield Markup('<a href="#{0}">{0}</a>').format(_name_of(schema))
    elif "const" in schema or "enum" in schema:
        yield from (_as_code(value) for value in schema.get("enum") or [schema["const"]] if value is not None)
    elif (kind := schema.get("type", "any value")) != "null":
        name, values = escape(kind), schema.get("items", schema.get("additionalProperties"))
        if kind == "array":
            name = Markup("list of [{}]").format(_name_type(values or {}))
        elif isinstance(values, dict) and "properties" not in schema:
            name = Markup("map to [{}]").format(_name_type(values))
        limits = Markup(", ").join(_list_limits(schema))
        yield Markup("{} ({})").format(name, limits) if limits else name


def _list_limits(schema: Schema) -> Iterator[str]:
    highest = schema["exclusiveMaximum"] - 1 if "exclusiveMaximum" in schema else schema.get("maximum")
    yield from _name_range(schema.get("minimum"), highest)
    for keyword, unit in _SIZES.items():
        for limits in _name_range(schema.get(f"min{keyword}"), schema.get(f"max{keyword}")):
            yield "not empty" if limits == "at least 1" else f"{limits} {unit}"
    if "pattern" in schema:
        yield Markup("matching <code>{}</code>").format(schema["pattern"])


def _name_range(low: float | None, high: float | None) -> Iterator[str]:
    if high is not None:
        yield f"at most {high:,}" if low is None else f"{low:,} to {high:,}"
    elif low is not None:
        yield f"at least {low:,}"


def _find_inner_objects(field: Schema) -> list[Schema]:
    """Returns the forms of a field that are objects with fields of their own, and have no name to link to."""
    return [option for option in _list_options(field) if "properties" in option]


def _group_other_fields(schema: Schema) -> dict[str, list[str]]:
    """Returns the names of the synonyms, hints and unsupported options, by their description."""
    groups: dict[str, list[str]] = {}
    for name, field in schema.get("properties", {}).items():
        if KIND in field:
            groups.setdefault(field["description"], []).append(name)
    return groups


def _name_of(reference: Schema) -> str:
    return str(reference["$ref"].rpartition("/")[2])


def _as_code(value: object) -> Markup:
    return Markup("<code>{}</code>").format(json.dumps(value))


def _mark_code(markdown: str) -> Markup:
    """Code spans are the only Markdown that the descriptions use."""
    return Markup(re.sub("`(.+?)`", r"<code>\1</code>", str(escape(markdown))))
