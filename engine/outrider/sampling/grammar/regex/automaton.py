"""Removes look-around from a pattern: builds its deterministic automaton, and reads a plain pattern off that."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from outrider.sampling.grammar.regex.syntax import (
    ANY,
    LAST_CODE,
    WORD,
    Characters,
    Choice,
    Look,
    Node,
    Repeat,
    walk,
    write,
)
from outrider.sampling.grammar.unenforceable import Unenforceable

_MAX_STATES, _MAX_STEPS, _MAX_CHARACTERS = 1000, 300_000, 50_000
_TOO_COMPLEX = "its look-around is too complex"
_EDGE = -1  # in place of a character, before the text or after it
_ANYTHING = Repeat(ANY, 0, None)

# What is left to match. A pair is a repeat and the number of rounds that it has made.
_Rest = tuple[Node | tuple[Repeat, int], ...]
# One way to match: its rest, and the look-aheads that are still open, each with the outcome that it needs.
_Thread = tuple[_Rest, frozenset[tuple[bool, "_State"]]]
_State = frozenset[_Thread]
_MATCHED: _Thread = (((_ANYTHING, 0),), frozenset())  # whatever follows


def without_lookaround(tree: Choice) -> str:
    """An anchored pattern for the texts in which `tree` finds a match."""
    nodes = list(walk(tree))
    if any(isinstance(node, Characters) and node.properties for node in nodes):
        raise Unenforceable("it has look-around together with a Unicode property")
    behind = [_single_character(node) for node in nodes if isinstance(node, Look) and not node.is_ahead]
    behind += [WORD] * (r"\b" in nodes or r"\B" in nodes)
    alphabet = _partition([*behind, *(node for node in nodes if isinstance(node, Characters))])
    moves, accepting = _minimise(*_Explorer(behind).explore(tree, [ranges[0][0] for ranges in alphabet]))
    return _eliminate_states(moves, accepting, alphabet)


def _single_character(look: Look) -> Characters:
    match look.body.branches:
        case ((Characters() as characters,),):
            return characters
    raise Unenforceable("it looks behind by more than one character")


def _partition(classes: list[Characters]) -> list[list[tuple[int, int]]]:
    """Groups the characters that no class tells apart. Surrogates are not characters."""
    cuts = {cut for each in classes for low, high in each.ranges for cut in (low, high + 1)}
    groups = defaultdict(list)
    for low, end in pairwise(sorted(cuts | {0, 0xD800, 0xE000, LAST_CODE + 1})):
        if not 0xD800 <= low < 0xE000:
            groups[tuple(low in each for each in classes)].append((low, end - 1))
    return list(groups.values())


class _Explorer:
    def __init__(self, behind: list[Characters]) -> None:
        """`behind` has the classes that the pattern asks of the character before a position."""
        self._behind = behind
        self._steps = 0

    def explore(self, tree: Choice, letters: list[int]) -> tuple[list[list[int]], list[bool]]:
        """Returns, for each state, the next state by letter and whether a text may end there. State 0 is the start."""
        alike: dict[tuple[bool, ...], int] = {}
        remembered = [alike.setdefault(tuple(code in each for each in self._behind), code) for code in letters]
        states = [(_begin(_ANYTHING, tree), _EDGE)]
        numbers, moves = {states[0]: 0}, list[list[int]]()
        for state, before in states:
            moves.append([])
            for code, kept in zip(letters, remembered, strict=True):
                next_state = (self._advance(state, before, code), kept)
                if numbers.setdefault(next_state, len(states)) == len(states):
                    states.append(next_state)
                moves[-1].append(numbers[next_state])
            if len(states) > _MAX_STATES:
                raise Unenforceable(_TOO_COMPLEX)
        return moves, [self._accepts(*state) for state in states]

    def _accepts(self, state: _State, before: int) -> bool:
        return any(
            not rest and all(self._accepts(ahead, before) == wanted for wanted, ahead in looks)
            for rest, looks in self._closure(state, before, _EDGE)
        )

    def _advance(self, state: _State, before: int, code: int) -> _State:
        threads = set()
        for rest, looks in self._closure(state, before, code):
            if not (rest and isinstance(rest[0], Characters) and code in rest[0]):
                continue
            moved = [(wanted, self._advance(ahead, before, code)) for wanted, ahead in looks]
            undecided = frozenset((wanted, ahead) for wanted, ahead in moved if ahead and _MATCHED not in ahead)
            if all(bool(ahead) == wanted for wanted, ahead in set(moved) - undecided):
                threads.add((rest[1:], undecided))
        return frozenset([_MATCHED] if _MATCHED in threads else threads)

    def _closure(self, state: _State, before: int, after: int) -> Iterator[_Thread]:
        """The threads that need a character or have ended, after every move that needs none."""
        waiting, seen = list(state), set(state)
        while waiting:
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise Unenforceable(_TOO_COMPLEX)
            rest, _ = thread = waiting.pop()
            if not rest or isinstance(rest[0], Characters):
                yield thread
                continue
            fresh = set(_unfold(thread, before, after)) - seen
            seen |= fresh
            waiting += fresh


def _begin(*nodes: Node) -> _State:
    return frozenset([((*nodes, _ANYTHING), frozenset())])


def _unfold(thread: _Thread, before: int, after: int) -> Iterator[_Thread]:
    rest, looks = thread
    first, tail = rest[0], rest[1:]
    match first:
        case Choice():
            yield from (((*branch, *tail), looks) for branch in first.branches)
        case Repeat():
            yield ((first, 0), *tail), looks
        case (repeat, rounds):
            if rounds >= repeat.least:
                yield tail, looks
            if repeat.most is None:
                yield (repeat.body, (repeat, min(rounds + 1, repeat.least)), *tail), looks
            elif rounds < repeat.most:
                yield (repeat.body, (repeat, rounds + 1), *tail), looks
        case Look(is_ahead=True):
            yield tail, looks | {(first.is_positive, _begin(first.body))}
        case Look():
            if (before != _EDGE and before in _single_character(first)) == first.is_positive:
                yield tail, looks
        case str():
            is_boundary = (before in WORD) != (after in WORD)
            if {"^": before == _EDGE, "$": after == _EDGE, r"\b": is_boundary, r"\B": not is_boundary}[first]:
                yield tail, looks


def _minimise(moves: list[list[int]], accepting: list[bool]) -> tuple[dict[int, list[int]], set[int]]:
    """Moore's algorithm. The start keeps its number."""
    blocks = list(map(int, accepting))
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        refined = [
            numbers.setdefault((block, *(blocks[next_state] for next_state in row)), len(numbers))
            for block, row in zip(blocks, moves, strict=True)
        ]
        if refined == blocks:
            merged = {
                block: [blocks[next_state] for next_state in row] for block, row in zip(blocks, moves, strict=True)
            }
            return merged, {block for block, accepts in zip(blocks, accepting, strict=True) if accepts}
        blocks = refined


def _eliminate_states(moves: dict[int, list[int]], accepting: set[int], alphabet: list[list[tuple[int, int]]]) -> str:
    """Replaces each state in turn by edges that go around it, until one edge leads from the start to the end."""
    start, end = -1, -2
    outgoing: dict[int, dict[int, str]] = defaultdict(dict)
    incoming: dict[int, set[int]] = defaultdict(set)

    def connect(source: int, target: int, label: str) -> None:
        known = outgoing[source].get(target)
        outgoing[source][target] = label = label if known is None else f"(?:{known}|{label})"
        incoming[target].add(source)
        if len(label) > _MAX_CHARACTERS:
            raise Unenforceable(_TOO_COMPLEX)

    connect(start, 0, "")
    for state, row in moves.items():
        if state in accepting:
            connect(state, end, "")
        for target in set(row):
            ranges = [ends for group, each in zip(alphabet, row, strict=True) if each == target for ends in group]
            connect(state, target, write(Characters(tuple(ranges))))
    remaining = set(moves)
    while remaining:
        state = min(remaining, key=lambda each: len(incoming[each] - {each}) * len(outgoing[each].keys() - {each}))
        remaining.remove(state)
        exits = outgoing.pop(state)
        loop = f"(?:{exits.pop(state)})*" if state in exits else ""
        for source in incoming.pop(state) - {state}:
            entry = outgoing[source].pop(state)
            for target, label in exits.items():
                connect(source, target, entry + loop + label)
        for target in exits:
            incoming[target].discard(state)
    return f"^{outgoing[start].get(end, write(Characters(())))}$"
