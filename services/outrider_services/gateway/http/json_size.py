"""Estimates the memory that JSON needs before it is parsed: the two bytes of an empty object become seventy."""

import re

# A number takes about 50 bytes by the time it is checked, and a string, object or array four times that.
MAX_NUMBERS = 600_000
_HEAVY_WEIGHT = 4
_STRING = re.compile(rb'"[^"]*"')


def weigh(text: bytes | bytearray) -> int:
    """Returns the memory that the parsed JSON would take, in units of one number. It may stop beyond MAX_NUMBERS."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")  # every quote that is left begins or ends a string
    if (num_strings := text.count(b'"') // 2) * _HEAVY_WEIGHT > MAX_NUMBERS:
        return num_strings * _HEAVY_WEIGHT
    structure = _STRING.sub(b"0", text)
    num_containers = structure.count(b"{") + structure.count(b"[")
    num_first_items = num_containers - structure.count(b"{}") - structure.count(b"[]")
    num_values = 1 + num_first_items + structure.count(b",") + structure.count(b":")
    return num_values + (_HEAVY_WEIGHT - 1) * (num_strings + num_containers)


def describe(limit: int) -> str:
    return f"{limit} values, where a string, key, object or array counts as {_HEAVY_WEIGHT}"
