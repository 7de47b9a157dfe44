"""Finds where a request's latest tokens have occurred before.

Token sequences are held as strings of one character a token, so that the searching runs inside `str`.
"""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

MEMORY_TOKENS = 1 << 19  # the capacity of an engine's memory of replies
_LEAD_IN = 8  # tokens of a prompt's end that are put before a reply, so that its opening can be matched too
_MAX_REMEMBERED = 4096  # tokens of one reply, which bounds the time that it takes to index
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
LONGEST_MATCH = _MATCH_LENGTHS[-1]
_KEY_LENGTHS = (8, 2)  # a long key finds the best occurrences, and a short one some where there are none
_OCCURRENCES_PER_KEY = 4


# (how many tokens match at least, the text that they are in, the index in it at which the continuation starts)
Match: TypeAlias = tuple[int, str, int]


def as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def remembered_span(num_prompt_tokens: int) -> slice:
    """Returns the part of a request's tokens that the memory keeps: the prompt's end, then the reply."""
    return slice(max(0, num_prompt_tokens - _LEAD_IN), num_prompt_tokens + _MAX_REMEMBERED)


def find_matches(text: str, latest: str) -> list[Match]:
    """Returns the last occurrence of each of ever longer suffixes of `latest`. In all, it scans `text` once."""
    matches: list[Match] = []
    end = len(text) - 1  # an occurrence must have something after it
    for length in _MATCH_LENGTHS:
        start = text.rfind(latest[-length:], 0, end) if length <= len(latest) else -1
        if start < 0:
            break
        if start + length == end and matches:
            matches.pop()
        end = start + length
        matches.append((length, text, end))
    return matches


class _Reply(NamedTuple):
    scope: bytes
    text: str
    first_position: int
    start: int  # the index in `text` at which the prompt ends
    created: float


class ReplyMemory:
    """The latest replies, up to a fixed number of tokens, indexed by hash chains as a compressor's window is.

    Every token has a position that only ever counts up. Tables are rings, so old entries are simply overwritten.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._num_positions = self._num_held = 0
        self._replies: list[_Reply | None] = [None] * capacity  # by position
        self._in_order: deque[_Reply] = deque()  # those that still have a position
        self._latest = {length: array("q", [-1]) * capacity for length in _KEY_LENGTHS}  # by the key's hash
        self._previous = {length: array("q", [-1]) * capacity for length in _KEY_LENGTHS}  # with the same hash

    def __len__(self) -> int:
        return self._num_held

    def add(self, scope: bytes, text: str, start: int, created: float) -> None:
        """Remembers text[start:]. What comes before it can be matched, but is never proposed."""
        reply = _Reply(scope, text, self._num_positions - start, start, created)
        self._num_positions += len(text) - start
        if not (positions := self._positions_of(reply)):
            return
        self._fill(positions, reply)
        self._in_order.append(reply)
        while not self._positions_of(self._in_order[0]):
            self._in_order.popleft()
        ends = range(len(text) - len(positions), len(text))
        for length in _KEY_LENGTHS:
            hashes = [hash((scope, text[end - length if end > length else 0 : end])) for end in ends]
            self._link(length, np.array(hashes) % self._capacity, positions.start)

    def forget(self, owner: bytes) -> None:
        """Drops the replies of every scope that starts with `owner`."""
        self._drop(lambda reply: reply.scope.startswith(owner))

    def expire(self, before: float) -> None:
        self._drop(lambda reply: reply.created < before)

    def find_matches(self, scope: bytes, latest: str) -> list[Match]:
        matches: list[Match] = []
        capacity = self._capacity
        oldest = max(0, self._num_positions - capacity)
        for length in _KEY_LENGTHS if self._num_held else ():
            key = latest[-length:]
            position = self._latest[length][hash((scope, key)) % capacity]
            for _ in range(_OCCURRENCES_PER_KEY):
                if position < oldest:
                    break
                reply = self._replies[position % capacity]
                if (
                    reply
                    and reply.scope == scope
                    and reply.text.endswith(key, 0, end := position - reply.first_position)
                ):
                    matches.append((_measure(reply.text, end, latest, len(key)), reply.text, end))
                position = self._previous[length][position % capacity]
            if matches:
                break
        return matches

    def _positions_of(self, reply: _Reply) -> range:
        """Returns those of its positions that later replies have not taken."""
        first = max(reply.first_position + reply.start, self._num_positions - self._capacity)
        return range(first, reply.first_position + len(reply.text))

    def _fill(self, positions: range, reply: _Reply | None) -> None:
        first = positions.start % self._capacity
        before_wrap = min(len(positions), self._capacity - first)
        for part in (slice(first, first + before_wrap), slice(0, len(positions) - before_wrap)):
            size = part.stop - part.start
            self._num_held += self._replies[part].count(None) - (0 if reply else size)
            self._replies[part] = [reply] * size

    def _drop(self, is_unwanted: Callable[[_Reply], bool]) -> None:
        """The hash chains stay, since scopes share them."""
        if unwanted := list(filter(is_unwanted, self._in_order)):
            for reply in unwanted:
                self._fill(self._positions_of(reply), None)
            self._in_order = deque(reply for reply in self._in_order if not is_unwanted(reply))

    def _link(self, key_length: int, buckets: np.ndarray, first_position: int) -> None:
        """Puts consecutive positions at the heads of their buckets' chains."""
        latest, previous = (np.frombuffer(table[key_length], np.int64) for table in (self._latest, self._previous))
        order = buckets.argsort(kind="stable")
        buckets, positions = buckets[order], first_position + order
        repeats, before = buckets[1:] == buckets[:-1], latest[buckets]
        before[1:][repeats] = positions[:-1][repeats]
        previous[positions % self._capacity] = before
        np.maximum.at(latest, buckets, positions)


def _measure(text: str, end: int, latest: str, known: int) -> int:
    """Returns how long a suffix of `latest` ends at `text[end]`, given that `known` tokens match."""
    for length in _MATCH_LENGTHS:
        if length > known:
            if length > len(latest) or not text.endswith(latest[-length:], 0, end):
                break
            known = length
    return known
