"""Reads text that arrives in pieces. Its readers are generators, which yield when they need more text.

A reader takes all but a marker's length of the text before it yields, so no character is looked at twice.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Reader: TypeAlias = Generator[None, None, _Result]

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[A-Za-z0-9_.:-]*")
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRINGS = re.compile(r'["{}\[\]<]')


@cache
def _compile(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


class Scanner:
    def __init__(self) -> None:
        self._buffer = ""
        self._at = 0
        self._length = 0
        self._has_ended = False

    @property
    def offset(self) -> int:
        """How many characters have been taken so far."""
        return self._length - len(self._buffer) + self._at

    def add(self, text: str, *, is_last: bool) -> None:
        self._buffer, self._at = self._buffer[self._at :] + text, 0
        self._length += len(text)
        self._has_ended = is_last

    def peek(self) -> Reader[str]:
        """Returns the next character, or "" at the end of the text."""
        while self._at == len(self._buffer) and not self._has_ended:
            yield
        return self._buffer[self._at : self._at + 1]

    def accept(self, expected: str) -> Reader[str]:
        """Takes and returns `expected` if it comes next. Otherwise it returns ""."""
        while (text := self._buffer[self._at : self._at + len(expected)]) != expected:
            if self._has_ended or not expected.startswith(text):
                return ""
            yield
        return self._take_to(self._at + len(expected))

    def skip(self, expected: str) -> Reader[str]:
        """Like `accept`, but white space may come first, and is then returned too."""
        space = yield from self.take_space()
        if (yield from self.accept(expected)):
            return space + expected
        self.give_back(space)
        return ""

    def take_space(self) -> Reader[str]:
        return self.take_run(_SPACE)

    def take_word(self) -> Reader[str]:
        return self.take_run(_WORD)

    def take_run(self, pattern: re.Pattern[str]) -> Reader[str]:
        """`pattern` is a class of characters, repeated."""
        parts = []
        while (yield from self.peek()) and (match := pattern.match(self._buffer, self._at)) and match[0]:
            parts.append(self._take_to(match.end()))
        return "".join(parts)

    def take_character(self) -> Reader[str]:
        return (yield from self.accept((yield from self.peek())))

    def copy_rest(self, add: Callable[[str], None]) -> Reader[None]:
        while (yield from self.peek()):
            add(self._take_to(len(self._buffer)))

    def copy_until(self, marker: str, add: Callable[[str], None]) -> Reader[str]:
        """Copies up to the marker. Returns it with the white space before it, or "" if the text ends first."""
        return self.copy_until_any((marker,), add)

    def copy_until_any(self, markers: tuple[str, ...], add: Callable[[str], None]) -> Reader[str]:
        """Like `copy_until`, up to the first of several markers. None of them may hold another."""
        space: list[str] = []
        while (found := _compile(markers).search(self._buffer, self._at)) or not self._has_ended:
            end = found.start() if found else len(self._buffer) - max(map(self._partial_marker_length, markers))
            if size := len(self._buffer[self._at : end].rstrip()):
                add("".join(space) + self._take_to(self._at + size))
                space.clear()
            space.append(self._take_to(end))
            if found:
                return "".join(space) + self._take_to(found.end())
            yield
        add("".join(space) + self._take_to(len(self._buffer)))
        return ""

    def copy_to_bracket(self, add: Callable[[str], None]) -> Reader[int]:
        """Copies JSON up to and including its next bracket. Returns 1 if that opens, and -1 if it closes.

        Returns 0 if the JSON breaks off first: at the end of the text, or before a tag.
        """
        in_string = False
        while (yield from self.peek()):
            match = (_IN_STRING if in_string else _OUTSIDE_STRINGS).search(self._buffer, self._at)
            if match is None:
                add(self._take_to(len(self._buffer)))
                continue
            if match[0] == "<":
                add(self._take_to(match.start()))
                break
            add(self._take_to(match.end()))
            if match[0] == '"':
                in_string = not in_string
            elif not in_string:
                return 1 if match[0] in "{[" else -1
            elif (yield from self.peek()):
                add(self._take_to(self._at + 1))  # the character after a backslash
        return 0

    def copy_to_close(self, depth: int, add: Callable[[str], None]) -> Reader[None]:
        """Copies JSON until that many open brackets have closed."""
        while depth and (change := (yield from self.copy_to_bracket(add))):
            depth += change

    def give_back(self, text: str) -> None:
        """`text` must be what was taken last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._buffer, self._at = text + self._buffer[self._at :], 0

    def _partial_marker_length(self, marker: str) -> int:
        """Returns how many characters at the end of the text may be the start of the marker."""
        return max(size for size in range(len(marker)) if self._buffer.endswith(marker[:size], self._at))

    def _take_to(self, end: int) -> str:
        taken, self._at = self._buffer[self._at : end], end
        return taken
