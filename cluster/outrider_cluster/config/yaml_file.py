"""Reads a YAML file that may hold secrets: an error gives the line, and quotes no value."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from outrider.errors import StartupError
from outrider_services.tools.text_file import read_text_file

_MAX_SIZE = 4 << 20
_MAX_VALUES = 200_000
_MAX_DEPTH = 20
_MAX_DIGITS = 100
_MAX_NAME_LENGTH = 200
_TOO_DEEP = f"nested deeper than the limit of {_MAX_DEPTH} levels"

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Entry:
    place: str  # the file and the line
    name: str  # as it was written, even if YAML would read a number
    value: Any
    problem: str | None = None  # an error message that starts with the place; `value` is then None


class _Refusal(Exception):
    def __init__(self, where: yaml.Event | yaml.Node, reason: str) -> None:
        super().__init__(f"line {_line(where)}: {reason}")


def read_entries(path: Path) -> list[Entry]:
    """Returns the top-level entries, including repeated names, which a loaded mapping would hide."""
    entries = read_each_entry(path)
    if problem := next((entry.problem for entry in entries if entry.problem), None):
        raise StartupError(problem)
    return entries


def read_each_entry(path: Path) -> list[Entry]:
    """Like `read_entries`, but a bad entry carries its own error. Raises only if the file cannot be parsed."""
    text = read_text_file(path, _MAX_SIZE)
    try:
        _check_limits(text)
        roots = [root for root in yaml.compose_all(text, _Loader) if not root.tag.endswith(":null")]
    except (_Refusal, yaml.YAMLError) as error:
        raise StartupError(_explain(path, error)) from None
    if not roots:
        return []
    if not isinstance(roots[0], yaml.MappingNode):
        return [Entry(str(path), "", None, f"{path} must hold lines of the form 'key: value'")]
    # All are checked before any is built, because building a merge rewrites its nodes.
    checked = [(_check_entry(path, name, value), value) for name, value in roots[0].value]
    entries = [entry if entry.problem else _build_entry(path, entry, value) for entry, value in checked]
    if roots[1:]:
        place = f"{path}, line {_line(roots[1])}"
        entries.append(Entry(place, "", None, f"{place}: not valid YAML: a second document starts here"))
    return entries


def _check_entry(path: Path, name: yaml.Node, value: yaml.Node) -> Entry:
    entry = Entry(f"{path}, line {_line(name)}", "", None)
    try:
        entry = replace(entry, name=_name(name))
        _check_value(value)
    except _Refusal as refusal:
        return replace(entry, problem=_explain(path, refusal))
    return entry


def _build_entry(path: Path, entry: Entry, value: yaml.Node) -> Entry:
    try:
        return replace(entry, value=_construct(value))
    except (_Refusal, yaml.YAMLError) as error:
        return replace(entry, problem=_explain(path, error))


def _explain(path: Path, error: Exception) -> str:
    if isinstance(error, _Refusal):
        return f"{path}, {error}"
    if not isinstance(error, yaml.MarkedYAMLError):
        return f"{path} holds control characters; save it as UTF-8 text"
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    problem = re.sub(r" '[^']{3,}'", "", error.problem or "")
    # libyaml reads ahead, so it may hit its own depth limit before it emits the events that exceed ours.
    reason = _TOO_DEEP if "nesting depth" in problem else f"not valid YAML: {problem}"
    return f"{path}{line}: {reason}"


def _check_limits(text: str) -> None:
    """Checks depth and size from the parser's events, before anything is built. An alias counts as its expansion."""
    values = characters = 0
    unfinished: list[tuple[str | None, int, int]] = []  # each open collection's anchor, and the counts before it
    sizes: dict[str | None, tuple[int, int]] = {}  # by anchor
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unfinished.pop()
            sizes[anchor] = values - values_before, characters - characters_before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1, len(event.value)
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise _Refusal(event, "not valid YAML: an alias needs a complete value with that anchor before it")
            values, characters = values + sizes[event.anchor][0], characters + sizes[event.anchor][1]
        if len(unfinished) > _MAX_DEPTH:
            raise _Refusal(event, _TOO_DEEP)
        if values > _MAX_VALUES:
            raise _Refusal(event, f"over the limit of {_MAX_VALUES:,} values, counting what aliases repeat")
        if characters > _MAX_SIZE:
            raise _Refusal(event, f"over the limit of {_MAX_SIZE >> 20} MiB, counting what aliases repeat")


def _check_value(node: yaml.Node) -> None:
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for name, value in node.value:
            if _name(name) in seen:
                raise _Refusal(name, "a field is given twice")
            seen.add(name.value)
            _check_value(value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_value(item)
    elif node.tag.endswith((":int", ":float")) and len(node.value) > _MAX_DIGITS:
        raise _Refusal(node, f"a number is over the limit of {_MAX_DIGITS} digits; if it is text, put it in quotes")


def _name(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or len(node.value) > _MAX_NAME_LENGTH:
        raise _Refusal(node, f"a name must be text, within the limit of {_MAX_NAME_LENGTH} characters")
    return str(node.value)


def _construct(node: yaml.Node) -> Any:
    try:
        return yaml.constructor.SafeConstructor().construct_object(node, deep=True)
    except (ValueError, LookupError, AttributeError):  # from a date such as 2024-13-45, or from `!!bool maybe`
        raise _Refusal(node, "not a valid date, number or boolean; if it is text, put it in quotes") from None


def _line(where: yaml.Event | yaml.Node) -> int:
    return where.start_mark.line + 1 if where.start_mark else 1
