"""Measures JSON before it is parsed. Parsed, the two bytes of an empty object take seventy."""

import re

# A number takes about 50 bytes by the time it is checked, and a string, object or array four times that.
MAX_NUMBERS = 600_000
_HEAVY = 4
_STRING = re.compile(rb'"[^"]*"')


def weigh(text: bytes | bytearray) -> int:
    """In numbers. Counting stops somewhere beyond MAX_NUMBERS."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")  # every quote that is left begins or ends a string
    if (num_strings := text.count(b'"') // 2) * _HEAVY > MAX_NUMBERS:
        return num_strings * _HEAVY
    marks = _STRING.sub(b"0", text)
    num_containers = marks.count(b"{") + marks.count(b"[")
    num_first_items = num_containers - marks.count(b"{}") - marks.count(b"[]")
    num_values = 1 + num_first_items + marks.count(b",") + marks.count(b":")
    return num_values + (_HEAVY - 1) * (num_strings + num_containers)


def describe(limit: int) -> str:
    return f"{limit} values, where a string, key, object or array counts as {_HEAVY}"
