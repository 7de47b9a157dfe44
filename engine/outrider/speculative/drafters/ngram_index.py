"""Finds where a request's latest tokens have occurred before.

Token sequences are held as strings of one character a token, so that the searching runs inside `str`.
"""

from array import array
from collections.abc import Sequence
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


class ReplyMemory:
    """The latest replies, up to a fixed number of tokens, indexed by hash chains as a compressor's window is.

    Every token has a position that only ever counts up. Tables are rings, so old entries are simply overwritten.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._num_positions = self._num_held = 0
        self._replies: list[_Reply | None] = [None] * capacity
        self._latest = {length: array("q", [-1]) * capacity for length in _KEY_LENGTHS}  # by the key's hash
        self._previous = {length: array("q", [-1]) * capacity for length in _KEY_LENGTHS}  # with the same hash

    def __len__(self) -> int:
        return self._num_held

    def add(self, scope: bytes, text: str, start: int) -> None:
        """Remembers text[start:]. What comes before it can be matched, but is never proposed."""
        reply = _Reply(scope, text, self._num_positions - start)
        ends = range(max(start, len(text) - self._capacity), len(text))
        self._num_positions += len(text) - start
        first = (reply.first_position + ends.start) % self._capacity
        before_wrap = min(len(ends), self._capacity - first)
        for part in (slice(first, first + before_wrap), slice(0, len(ends) - before_wrap)):
            self._num_held += self._replies[part].count(None)
            self._replies[part] = [reply] * (part.stop - part.start)
        for length in _KEY_LENGTHS if ends else ():
            hashes = [hash((scope, text[end - length if end > length else 0 : end])) for end in ends]
            self._link(length, np.array(hashes) % self._capacity, reply.first_position + ends.start)

    def forget(self, owner: bytes) -> None:
        """Drops the replies of every scope that starts with `owner`. The hash chains stay, since tenants share them."""
        if not self._num_held:  # a server that starts is told of every earlier purge
            return
        self._replies = [None if reply and reply.scope.startswith(owner) else reply for reply in self._replies]
        self._num_held = self._capacity - self._replies.count(None)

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
