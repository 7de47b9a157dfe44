"""Walks a schema, lowers each object in it, and gives its references, unions and intersections a plain form."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from outrider.errors import RequestError
from outrider.sampling.grammar.schema.document import Document, Schema
from outrider.sampling.grammar.schema.keywords import ASSERTIONS, keep_assertions, properties_of, required_of
from outrider.sampling.grammar.schema.lowering import STEPS
from outrider.sampling.grammar.schema.unions import find_tag, names_to_forbid
from outrider.sampling.grammar.unenforceable import Unenforceable

DEFINITIONS = "#/$defs/"


class _Extra(NamedTuple):
    """Names to add to whichever objects a schema stands for. llguidance cannot intersect with a recursive one."""

    required: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()


_NOTHING = _Extra()


class Rewriter:
    def __init__(self, source: Schema, name: str, *, lenient: bool) -> None:
        self.name = name
        self.lenient = lenient
        self.definitions: dict[str, Any] = {}
        self.nodes: list[tuple[Schema, str]] = []  # each rewritten object and its field, with children first
        self._document = Document(source)
        self._numbers: dict[tuple[int, _Extra], str] = {}
        self._waiting: list[tuple[str, Any, str, _Extra]] = []
        self.root: Schema = self._rewrite(source, "")
        for number, target, path, extra in self._waiting:  # which grows meanwhile
            self.definitions[number] = self._rewrite(target, path, extra)

    def refuse(self, path: str, reason: str) -> RequestError:
        field = f", field {path[-200:].removeprefix('.')}" if path else ""
        return RequestError(f"in {self.name}{field}: {reason}", "grammar")

    def give_up(self, node: Schema, keyword: str, path: str, cause: str) -> None:
        """Leaves a keyword to the model, if that is allowed."""
        if not self.lenient:
            raise self.refuse(path, f"{keyword} cannot be enforced: {cause}")
        node.pop(keyword, None)
        if keyword == "patternProperties":  # or the names that it let in would now be forbidden
            node.pop("additionalProperties", None)

    @contextmanager
    def _trying(self, node: Schema, keyword: str, path: str) -> Iterator[None]:
        try:
            yield
        except Unenforceable as error:
            self.give_up(node, keyword, path, str(error))

    def _rewrite(self, source: Any, path: str, extra: _Extra = _NOTHING) -> Any:
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            self.give_up({}, f"{source!r:.40}", path, "a schema must be an object or a boolean")
            return True
        node = keep_assertions(source)
        for keyword, value in list(node.items()):
            if not isinstance(value, ASSERTIONS[keyword]):
                self.give_up(node, keyword, path, f"{value!r:.40} is not a valid value for it")
        for keyword, step in STEPS.items():
            if keyword in node:
                with self._trying(node, keyword, path):
                    step(node, keyword, self._document)
        if "properties" in node or "additionalProperties" in node:
            extra = _add_names(node, extra)
        self._rewrite_parts(node, source, path)
        self._rewrite_combinations(node, source, path, extra)
        self.nodes.append((node, path))
        # OpenAPI's keyword, which the openai SDK writes for zod's nullable().
        return {"anyOf": [node, {"type": "null"}]} if source.get("nullable") is True else node

    def _rewrite_parts(self, node: Schema, source: Schema, path: str) -> None:
        if "properties" in node:
            shared = source.get("additionalProperties") or object()  # each key of an enum has this one schema
            node["properties"] = {
                name: self._refer(part, f"{path}.*") if part is shared else self._rewrite(part, f"{path}.{name[:100]}")
                for name, part in node["properties"].items()
            }
        if patterns := node.get("patternProperties"):
            node["patternProperties"] = {key: self._rewrite(part, f"{path}.*") for key, part in patterns.items()}
        if prefix := node.get("prefixItems"):
            node["prefixItems"] = [self._rewrite(part, f"{path}[{index}]") for index, part in enumerate(prefix)]
        for keyword, step in ("items", "[]"), ("additionalProperties", ".*"):
            if keyword in node:
                node[keyword] = self._rewrite(node[keyword], path + step)

    def _rewrite_combinations(self, node: Schema, source: Schema, path: str, extra: _Extra) -> None:
        if "$ref" in node:
            with self._trying(node, "$ref", path):
                target = self._document.resolve(source)
                node |= self._refer(target, path, extra)
                if isinstance(target, dict) and node.get("type") == target.get("type"):
                    node.pop("type", None)
        if members := node.get("allOf"):
            node["allOf"] = [
                self._rewrite(member, path, extra._replace(allowed=extra.allowed + self._missing(member, members)))
                for member in members
            ]
        if "anyOf" in node:
            node["anyOf"] = [self._rewrite(option, path, extra) for option in node["anyOf"]]
        if "oneOf" in node:
            options = node.pop("oneOf")
            apart = None if "anyOf" in node else self._keep_apart(options, extra)
            node["anyOf" if apart else "oneOf"] = [
                self._rewrite(option, path, own)
                for option, own in zip(options, apart or [extra] * len(options), strict=True)
            ]

    def _keep_apart(self, options: list[Any], extra: _Extra) -> list[_Extra] | None:
        """What to add to each option so that its values match no other, if that can be found."""
        if (tag := find_tag(options, self._document)) is not None:
            return [extra._replace(required=tuple(dict.fromkeys([*extra.required, tag])))] * len(options)
        if forbidden := names_to_forbid(options, self._document):
            return [extra._replace(forbidden=extra.forbidden + names) for names in forbidden]
        return None

    def _refer(self, target: Any, path: str, extra: _Extra = _NOTHING) -> Schema:
        key = id(target), _Extra(*(tuple(dict.fromkeys(names)) for names in extra))
        if key not in self._numbers:
            self._numbers[key] = str(len(self._numbers))
            self._waiting.append((self._numbers[key], target, path, key[1]))
        return {"$ref": DEFINITIONS + self._numbers[key]}

    def _missing(self, member: Any, members: list[Any]) -> tuple[str, ...]:
        """zod closes each side of an intersection, so that no value fits both. It means the properties of all."""
        own = self._document.alternatives(member)
        if any(leaf.get("additionalProperties") is not False or leaf.get("patternProperties") for leaf in own):
            return ()
        others = [self._document.alternatives(other) for other in members if other is not member]
        known = {name for leaf in own for name in properties_of(leaf)}
        is_needed = [
            all((required_of(leaf) & properties_of(leaf).keys()) - known for leaf in other) for other in others
        ]
        names = (name for other in others for leaf in other for name in properties_of(leaf))
        return tuple(names) if any(is_needed) else ()


def _add_names(node: Schema, extra: _Extra) -> _Extra:
    """Returns what is left for the schemas that this one is combined with."""
    if extra.required:
        node["required"] = [
            *node.get("required", ()),
            *(name for name in extra.required if name not in required_of(node)),
        ]
    if extra.allowed:
        declared = node.get("properties", {})
        node["properties"] = declared | {name: True for name in extra.allowed if name not in declared}
    if extra.forbidden:
        node["properties"] = node.get("properties", {}) | dict.fromkeys(extra.forbidden, False)
    return extra._replace(required=())
