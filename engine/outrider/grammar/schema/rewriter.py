"""Walks a schema, lowers each object in it, and gives its references, unions and intersections a plain form."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from outrider.errors import RequestError
from outrider.grammar.schema.document import Document, Schema, identify
from outrider.grammar.schema.keywords import ASSERTIONS, keep_assertions
from outrider.grammar.schema.lowering import STEPS
from outrider.grammar.unenforceable import Unenforceable

DEFINITIONS = "#/$defs/"


class _Extra(NamedTuple):
    """Names to add to whichever objects a schema stands for. llguidance cannot intersect with a recursive one."""

    required: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()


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
            # Once its tag is required, a value matches one option at most.
            tags = () if "anyOf" in node else self._find_tags(node["oneOf"])
            tagged = extra._replace(required=tuple(dict.fromkeys(extra.required + tags)))
            node["anyOf" if tags else "oneOf"] = [self._rewrite(option, path, tagged) for option in node.pop("oneOf")]

    def _refer(self, target: Any, path: str, extra: _Extra = _NOTHING) -> Schema:
        key = id(target), _Extra(*(tuple(dict.fromkeys(names)) for names in extra))
        if key not in self._numbers:
            self._numbers[key] = str(len(self._numbers))
            self._waiting.append((self._numbers[key], target, path, key[1]))
        return {"$ref": DEFINITIONS + self._numbers[key]}

    def _find_tags(self, options: list[Any]) -> tuple[str, ...]:
        """A property whose constants tell all the options apart, or nothing."""
        groups = [self._document.alternatives(option) for option in options]
        leaves = [leaf for group in groups for leaf in group]
        if not leaves or any(leaf.get("type") != "object" or leaf.get("nullable") for leaf in leaves):
            return ()
        # A tag that is required already costs the model no freedom.
        for name in sorted(_properties(leaves[0]), key=lambda name: name not in _required(leaves[0])):
            values = [self._tag_values(group, name) for group in groups]
            if all(values) and sum(map(len, values)) == len(set[Any]().union(*values)):
                return (name,)
        return ()

    def _tag_values(self, leaves: list[Schema], name: str) -> set[Any]:
        """Empty unless each of these objects lists the values of that property."""
        try:
            lists = [self._document.constants(_properties(leaf).get(name)) or [] for leaf in leaves]
        except Unenforceable:  # reported where that property is rewritten
            return set()
        return {identify(value) for values in lists for value in values} if all(lists) else set()

    def _missing(self, member: Any, members: list[Any]) -> tuple[str, ...]:
        """zod closes each side of an intersection, so that no value fits both. It means the properties of all."""
        own = self._document.alternatives(member)
        if any(leaf.get("additionalProperties") is not False or leaf.get("patternProperties") for leaf in own):
            return ()
        others = [self._document.alternatives(other) for other in members if other is not member]
        known = {name for leaf in own for name in _properties(leaf)}
        is_needed = [all((_required(leaf) & _properties(leaf).keys()) - known for leaf in other) for other in others]
        names = (name for other in others for leaf in other for name in _properties(leaf))
        return tuple(names) if any(is_needed) else ()


def _add_names(node: Schema, extra: _Extra) -> _Extra:
    """Returns what is left for the schemas that this one is combined with."""
    if extra.required:
        node["required"] = [
            *node.get("required", ()),
            *(name for name in extra.required if name not in _required(node)),
        ]
    if extra.allowed:
        declared = node.get("properties", {})
        node["properties"] = declared | {name: True for name in extra.allowed if name not in declared}
    return extra._replace(required=())


def _properties(source: Schema) -> Schema:
    return found if isinstance(found := source.get("properties"), dict) else {}


def _required(source: Schema) -> set[str]:
    names = source.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()
