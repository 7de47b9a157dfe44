"""A schema as it was sent: what its references point to, and what can be told of a part without compiling it."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from outrider.sampling.grammar.schema.keywords import ASSERTIONS, types_of
from outrider.sampling.grammar.unenforceable import Unenforceable

Schema = dict[str, Any]
_MAX_DEPTH = 16  # of references and unions that are followed to learn something; it ends cycles
_MAX_RANGE = 32  # of the integers that are listed one by one
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}


class Document:
    def __init__(self, root: Schema) -> None:
        self._bases: dict[int, str] = {}  # by the identity of each object that has a reference
        self._named: dict[str, Schema] = {"": root}
        waiting: list[tuple[Any, str]] = [(root, "")]
        while waiting:
            part, base = waiting.pop()
            if isinstance(part, dict):
                base = self._index(part, base)
                part = part.values()
            waiting += [(child, base) for child in part if isinstance(child, dict | list)]

    def resolve(self, source: Schema) -> Any:
        """The target of the `$ref` in this part."""
        reference = source["$ref"]
        try:
            address = _join(self._bases[id(source)], reference)
            resource, fragment = urldefrag(address)
            if not fragment.startswith("/"):
                return self._named[address if fragment else resource]
            target: Any = self._named[resource]
            for step in fragment[1:].split("/"):
                if isinstance(target, list):
                    target = target[int(step)]
                else:  # zod writes names as they are, without percent-encoding
                    name = step.replace("~1", "/").replace("~0", "~")
                    target = target[name if name in target else unquote(name)]
        except (LookupError, TypeError, ValueError):
            raise Unenforceable(f"{reference!r:.100} is not a part of this schema") from None
        return target

    def alternatives(self, source: Any, depth: int = 0) -> list[Schema]:
        """Schemas of which every valid value matches one, looking through references and unions."""
        if not isinstance(source, dict):
            return [{}]
        if depth < _MAX_DEPTH and not source.keys() & {"properties", "enum", "const"}:
            with suppress(Unenforceable):
                if "$ref" in source:
                    return self.alternatives(self.resolve(source), depth + 1)
            options = source.get("anyOf") or source.get("oneOf")
            if not options and isinstance(members := source.get("allOf"), list):
                options = members[:1]
            if options and isinstance(options, list):
                return [leaf for option in options for leaf in self.alternatives(option, depth + 4)]
        return [source]

    def unwrap(self, source: Any) -> Any:
        """Follows references that have only annotations beside them."""
        for _ in range(_MAX_DEPTH):
            if isinstance(source, dict) and source.keys() & ASSERTIONS == {"$ref"}:
                source = self.resolve(source)
        return source

    def constants(self, source: Any) -> list[Any] | None:
        """Every valid value, if the schema does nothing but list some strings, numbers, booleans or null."""
        source = self.unwrap(source)
        if not isinstance(source, dict):
            return None
        keywords = (source.keys() & ASSERTIONS) - {"type"}
        values: Any = [source["const"]] if keywords == {"const"} else source["enum"] if keywords == {"enum"} else None
        if not keywords and source.get("type") == "boolean":
            values = [True, False]
        if not keywords and source.get("type") == "null":
            values = [None]
        if keywords == {"minimum", "maximum"} and source.get("type") == "integer":
            low, high = source["minimum"], source["maximum"]
            if type(low) is int and type(high) is int and high - low < _MAX_RANGE:
                values = list(range(low, high + 1))
        if keywords == {"anyOf"} and isinstance(source["anyOf"], list):
            options = [self.unwrap(option) for option in source["anyOf"]]
            lists = [self.constants(option) for option in options if isinstance(option, dict) and "anyOf" not in option]
            if len(lists) == len(options) and None not in lists:
                values = [value for each in lists for value in each or ()]
        if not isinstance(values, list) or not all(type(value) in _JSON_TYPES for value in values):
            return None
        fitting = [value for value in values if _JSON_TYPES[type(value)] in types_of(source)]
        return list({identify(value): value for value in fitting}.values())

    def _index(self, part: Schema, base: str) -> str:
        with suppress(ValueError):
            if isinstance(name := part.get("$id"), str):
                self._named[(address := _join(base, name)).removesuffix("#")] = part
                base = urldefrag(address).url
        if isinstance(anchor := part.get("$anchor"), str):
            self._named[f"{base}#{anchor}"] = part
        if isinstance(part.get("$ref"), str):
            self._bases[id(part)] = base
        return base


def identify(constant: Any) -> tuple[bool, Any]:
    """Equal for equal JSON values. Python's True equals 1, but JSON's does not."""
    return isinstance(constant, bool), constant


def _join(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)
