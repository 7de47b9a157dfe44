"""Terminals for a string that is written as it is, with no quotes or escapes."""

from outrider.sampling.grammar.lark import regex
from outrider.sampling.grammar.regex.syntax import Choice, Look, Node, parse, walk, write
from outrider.sampling.grammar.unenforceable import Unenforceable

ANY_TEXT = "/(?s:.*)/"
_HEX, _BYTE, _LABEL = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "0[48]|[2468][048]|[13579][26]"
_DATE = f"([0-9]{{4}}-({_DAY})|([0-9]{{2}}({_FOURTH})|({_FOURTH})00)-02-29)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_GROUP = f"{_HEX}{{1,4}}"
_SHORT_IPV6 = (
    ":".join([_GROUP] * before) + "::" + (f"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
)
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
# llguidance knows these only inside JSON's quotes.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_CLOCK}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *_SHORT_IPV6]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}


def without(tag: str) -> str:
    """Any text that does not hold the tag, whose only "<" is its first character.

    It has no negation, since beside a greatest length that exceeds llguidance's limits.
    """
    codes = [f"\\x{ord(character):02x}" for character in tag[1:]]
    other = f"([^<{codes[-1]}][^<]*)?"  # what may follow a "<"
    for code in reversed(codes[:-1]):
        other = f"([^<{code}][^<]*|{code}{other})?"
    return regex(f"[^<]*(<{other})*")


def containing(pattern: str) -> str:
    """Any text in which the pattern is found, as JSON Schema means it."""
    return regex("|".join(_pad(branch) for branch in _list_branches(parse(pattern))))


def _list_branches(tree: Choice) -> list[tuple[Node, ...]]:
    """Opens a group that is a whole branch, since it may hold the anchors."""
    branches = []
    for branch in tree.branches:
        branches += _list_branches(branch[0]) if len(branch) == 1 and isinstance(branch[0], Choice) else [branch]
    return branches


def _pad(branch: tuple[Node, ...]) -> str:
    is_at_start, is_at_end = branch[:1] == ("^",), branch[-1:] == ("$",)
    body = Choice((branch[is_at_start : len(branch) - is_at_end],))
    if any(isinstance(node, str | Look) for node in walk(body)):
        raise Unenforceable("outside JSON, ^ and $ may be only at its ends")
    return "(?s:.*)" * (not is_at_start) + write(body) + "(?s:.*)" * (not is_at_end)
