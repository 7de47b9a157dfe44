"""Reads a pattern into a tree, and writes a tree in the syntax of Rust's regex crate, which llguidance uses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from outrider.sampling.grammar.unenforceable import Unenforceable

LAST_CODE = 0x10FFFF
Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends included


# Nodes compare by identity, which keeps the automaton's states cheap to hash.
@dataclass(frozen=True, eq=False)
class Characters:
    ranges: Ranges
    properties: str = ""  # such as \p{L}, as written
    is_negated: bool = False

    def __contains__(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges) != self.is_negated


@dataclass(frozen=True, eq=False)
class Choice:
    branches: tuple[tuple["Node", ...], ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Look:
    body: Choice
    is_ahead: bool
    is_positive: bool


Node = Characters | Choice | Repeat | Look | str  # a string is one of the assertions ^, $, \b and \B

ANY = Characters(((0, LAST_CODE),))
WORD = Characters(((48, 57), (65, 90), (95, 95), (97, 122)))
_DOT = Characters(((10, 10), (13, 13), (0x2028, 0x2029)), is_negated=True)
_WIDE_SPACES = (0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF)
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": WORD.ranges,
    "s": ((9, 13), (32, 32), (0x2000, 0x200A), *((code, code) for code in _WIDE_SPACES)),
}
_CONTROLS = {"0": 0, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_ASSERTIONS = {"^": "^", r"\A": "^", "$": "$", r"\z": "$", r"\Z": "$", r"\b": r"\b", r"\B": r"\B"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0

    def read_all(self) -> Choice:
        tree = self._choice()
        if self._position < len(self._pattern):
            raise Unenforceable("it closes a group that is not open")
        return tree

    def _take(self, syntax: str) -> re.Match[str] | None:
        if match := re.compile(syntax, re.DOTALL).match(self._pattern, self._position):
            self._position = match.end()
        return match

    def _choice(self) -> Choice:
        branches: list[list[Node]] = [[]]
        while not self._take(r"(?=\))|\Z"):
            if self._take(r"\|"):
                branches.append([])
            else:
                branches[-1].append(self._repeated(self._atom()))
        return Choice(tuple(map(tuple, branches)))

    def _repeated(self, body: Node) -> Node:
        if match := self._take(r"([*+?])\??"):
            return Repeat(body, *_QUANTIFIERS[match[1]])
        if match := self._take(r"\{(\d{1,9})(,(\d{0,9}))?\}\??"):
            most = match[3] if match[2] else match[1]
            return Repeat(body, int(match[1]), int(most) if most else None)
        return body

    def _atom(self) -> Node:
        if match := self._take(r"[$^]|\\[AzZbB]"):
            return _ASSERTIONS[match[0]]
        if match := self._take(r"\((?:\?(?:(<?)([=!])|:|P?<\w+>)|(?!\?))"):
            body = self._choice()
            if not self._take(r"\)"):
                raise Unenforceable("it leaves a group open")
            return Look(body, not match[1], match[2] == "=") if match[2] else body
        if match := self._take(r"\(\?.?|[*+?]|\{,\d+\}"):
            raise Unenforceable(f"{match[0]} is not supported at character {match.start() + 1}")
        if match := self._take(r"\[(\^?)"):
            return self._class(is_negated=bool(match[1]))
        if self._take(r"\."):
            return _DOT
        member = self._member()
        return Characters(((member, member),)) if isinstance(member, int) else member

    def _class(self, *, is_negated: bool) -> Characters:
        ranges: list[tuple[int, int]] = []
        properties = ""
        while not self._take(r"\]"):
            if self._take(r"\[:\w+:\]|&&"):
                raise Unenforceable("it has a character class that languages read differently")
            first = self._member()
            if isinstance(first, Characters):
                ranges += first.ranges
                properties += first.properties
                continue
            last = self._member() if self._take(r"-(?!\]|\\[dDwWsSpP])") else first
            if not isinstance(last, int) or last < first:
                raise Unenforceable("it has a range of characters that runs backwards")
            ranges.append((first, last))
        return Characters(tuple(ranges), properties, is_negated)

    def _member(self) -> int | Characters:
        if match := self._take(r"\\([dDwWsS])"):
            ranges = _CLASSES[match[1].lower()]
            return Characters(ranges if match[1].islower() else _complement(ranges))
        if match := self._take(r"\\[pP]\{[\w=]+\}"):
            return Characters((), match[0])
        if match := self._take(r"\\(?:[ux]\{([\da-fA-F]{1,6})\}|u([\da-fA-F]{4})|x([\da-fA-F]{2}))"):
            if 0xD800 <= (code := int(match[1] or match[2] or match[3], 16)) <= 0xDFFF or code > LAST_CODE:
                raise Unenforceable(f"{match[0]} is not a whole character")
            return code
        if match := self._take(r"\\([0btnvfr])"):
            return _CONTROLS[match[1]]
        if self._take(r"\\[1-9k]"):
            raise Unenforceable("it has a back-reference")
        if match := self._take(r"\\([^a-zA-Z])|([^\\])"):
            return ord(match[1] or match[2])
        raise Unenforceable("it has an unknown escape, or ends too early")


def parse(pattern: str) -> Choice:
    return _Parser(pattern).read_all()


def write(node: Node) -> str:
    """The tree has no look-around."""
    match node:
        case Characters():
            ranges = "".join(map(_write_range, node.ranges)) + node.properties
            if not ranges:
                return write(Characters(ANY.ranges, is_negated=not node.is_negated))
            return f"[{'^' * node.is_negated}{ranges}]"
        case Choice():
            return f"(?:{'|'.join(''.join(map(write, branch)) for branch in node.branches)})"
        case Repeat():
            return f"{write(node.body)}{{{node.least},{'' if node.most is None else node.most}}}"
    assert isinstance(node, str)
    return node


def walk(node: Node) -> Iterable[Node]:
    yield node
    if isinstance(node, Choice):
        for branch in node.branches:
            for child in branch:
                yield from walk(child)
    elif isinstance(node, Repeat | Look):
        yield from walk(node.body)


def _write_range(ends: tuple[int, int]) -> str:
    codes = dict.fromkeys(ends)
    return "-".join(chr(code) if chr(code).isascii() and chr(code).isalnum() else f"\\x{{{code:x}}}" for code in codes)


def _complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in sorted(ranges))]
    ends = [*(low - 1 for low, _ in sorted(ranges)), LAST_CODE]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)
