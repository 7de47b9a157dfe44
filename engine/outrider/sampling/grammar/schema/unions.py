"""Finds what tells the options of a `oneOf` apart. It then means the same as `anyOf`, which a grammar can enforce."""

from typing import Any

from outrider.sampling.grammar.schema.document import Document, Schema, identify
from outrider.sampling.grammar.schema.keywords import properties_of, required_of, types_of
from outrider.sampling.grammar.unenforceable import Unenforceable


def find_tag(options: list[Any], document: Document) -> str | None:
    """A property whose constants differ in all the options. Once it is required, a value matches one at most."""
    groups = [document.alternatives(option) for option in options]
    leaves = [leaf for group in groups for leaf in group]
    if not leaves or any(leaf.get("type") != "object" or leaf.get("nullable") for leaf in leaves):
        return None
    # A tag that is required already costs the model no freedom.
    for name in sorted(properties_of(leaves[0]), key=lambda name: name not in required_of(leaves[0])):
        values = [_tag_values(group, name, document) for group in groups]
        if all(values) and sum(map(len, values)) == len(set[Any]().union(*values)):
            return name
    return None


def _tag_values(leaves: list[Schema], name: str, document: Document) -> set[Any]:
    """Empty unless each of these objects lists the values of that property."""
    try:
        lists = [document.constants(properties_of(leaf).get(name)) or [] for leaf in leaves]
    except Unenforceable:  # reported where that property is rewritten
        return set()
    return {identify(value) for values in lists for value in values} if all(lists) else set()


def names_to_forbid(options: list[Any], document: Document) -> list[tuple[str, ...]] | None:
    """For each option, the properties that it does not declare and that its values need to match another.

    Options of different types need none. The result is None if some value could still match two options.
    """
    groups = [document.alternatives(option) for option in options]
    result = []
    for group in groups:
        declared = {name for leaf in group for name in (*properties_of(leaf), *required_of(leaf))}
        names = set()
        for other in (leaf for others in groups if others is not group for leaf in others):
            for leaf in group:
                if not (shared := [kind for kind in types_of(leaf) if kind in types_of(other)]):
                    continue
                if shared != ["object"] or not properties_of(leaf) or not (foreign := required_of(other) - declared):
                    return None
                if leaf.get("additionalProperties") is not False or leaf.get("patternProperties"):
                    names.add(min(foreign))
        result.append(tuple(sorted(names)))
    return result
