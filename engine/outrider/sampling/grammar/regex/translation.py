"""Chooses the cheapest way to have a pattern enforced."""

from functools import cache

from outrider.sampling.grammar.probe import find_error
from outrider.sampling.grammar.regex.automaton import without_lookaround
from outrider.sampling.grammar.regex.syntax import Choice, Look, Node, parse, walk, write


@cache
def as_patterns(pattern: str) -> list[str]:
    """Patterns that a text matches all of if it matches this one."""
    if not find_error({"type": "string", "pattern": pattern}):
        return [pattern]
    tree = parse(pattern)
    if len(tree.branches) > 1 or tree.branches[0][:1] != ("^",):
        return [_plain(tree)]
    # Each look-ahead at the very start is a pattern of its own, which keeps the automata small.
    parts: list[tuple[Node, ...]] = []
    rest = tree.branches[0][1:]
    while rest and isinstance(look := rest[0], Look) and look.is_ahead:
        is_simple = look.is_positive and len(look.body.branches) == 1
        parts.append(look.body.branches[0] if is_simple else (look,))
        rest = rest[1:]
    return [_plain(Choice((("^", *part),))) for part in (*parts, rest)]


@cache
def as_one_pattern(pattern: str) -> str:
    first, *others = as_patterns(pattern)
    return without_lookaround(parse(pattern)) if others else first


def _plain(tree: Choice) -> str:
    if not any(isinstance(node, Look) for node in walk(tree)):
        written = "|".join("".join(map(write, branch)) for branch in tree.branches)
        if not find_error({"type": "string", "pattern": written}):
            return written
    return without_lookaround(tree)
