"""Files of requests, read the same way by every command: JSON, a table, or plain text with one chat message a line."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import typer

from outrider_services.tools.bench.workload.json_values import read_json_values
from outrider_services.tools.bench.workload.rows import Row, parse_row
from outrider_services.tools.bench.workload.table import read_table, starts_table
from outrider_services.tools.bench.workload.text import WorkloadText, open_text
from outrider_services.tools.errors import CommandError
from outrider_services.tools.text_file import PIECE, BadLine

__all__ = ["MAX_ROWS", "Row", "print_warning", "read_for_training", "read_workload"]

MAX_ROWS = 500_000
_BUILT_IN = Path(__file__).parent.with_name("prompts.jsonl")
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_UNREAD_SUFFIXES = (".yaml", ".yml", ".toml", ".xml", ".html", ".rtf")
_OBJECT_START = re.compile(r"""\{\s*("|'\w+':)""")
_ARRAY_START = re.compile(r'\[\s*[]{"]')
# Data sets carry ids, answers and the like, which the server would refuse.
_REQUEST_FIELDS = ("messages", "prompt", "max_tokens", "temperature", "top_p", "stop")


def read_workload(
    path: Path | None,
    skip: int = 0,
    limit: int | None = None,
    *,
    is_timed: bool = True,
    is_wanted: Callable[[Row], bool] | None = None,
) -> list[Row]:
    """Reads no further than the last row that is wanted. With `is_timed`, a row is sent with all its fields."""
    return list(_select_rows(path, None, skip, limit, print_warning, is_timed=is_timed, is_wanted=is_wanted))


def read_for_training(
    path: Path, skip: int, limit: int | None, warn: Callable[[str], None], content: bytes | None = None
) -> Iterator[Row]:
    """Yields rows with only the fields of the requests that warm a draft. With `content`, the path is only its name."""
    several, private = [], []
    for row in _select_rows(path, content, skip, limit, warn, is_timed=False, is_wanted=None):
        if row.num_replies != 1:
            several.append(row.line)
        fields = {name: value for name, value in row.fields.items() if name in _REQUEST_FIELDS}
        if not row.may_store:
            private.append(row.line)
            fields["store"] = False
        yield replace(row, fields=fields | row.template_fields)
    if several:
        warn(f'{path}, {_name_lines(several)}: "n" is ignored, as a job takes one reply a prompt')
    if private:
        warn(
            f"{path}, {_name_lines(private)}: not logged, as \"store\" is false, unless the tenant has 'learn: always'"
        )


def print_warning(warning: str) -> None:
    typer.echo(f"warning: {warning}", err=True)


def _select_rows(
    path: Path | None,
    content: bytes | None,
    skip: int,
    limit: int | None,
    warn: Callable[[str], None],
    *,
    is_timed: bool,
    is_wanted: Callable[[Row], bool] | None,
) -> Iterator[Row]:
    name, num_seen, num_taken = path or "the built-in workload", 0, 0
    try:
        with open_text(path or _BUILT_IN, content, is_read_whole=limit is None) as text:
            for num_seen, row in enumerate(_read_rows(text), start=1):
                if num_seen > MAX_ROWS:
                    raise BadLine(row.line, f"past the limit of {MAX_ROWS:,} rows; give --limit, or split the file")
                if num_seen <= skip:
                    continue
                if is_timed and row.num_replies != 1:
                    raise BadLine(row.line, '"n" must be 1: time per token is defined for one reply')
                if row.ends_in_answer and not (is_timed and row.fields.get("continue_final_message")):
                    row.fields["messages"].pop()
                    if is_timed:
                        text.warnings["the chat's last answer is left out, for the server to give"].append(row.line)
                if is_wanted is None or is_wanted(row):
                    num_taken += 1
                    yield row
                if num_taken == limit:
                    break
    except BadLine as error:
        raise CommandError(f"{name}, line {error.line}: {error}") from None
    if not num_seen:
        raise CommandError(f"{name} holds no requests")
    if num_seen <= skip:
        raise CommandError(f"--skip {skip} leaves none of the {num_seen} rows of {name}")
    for warning, lines in text.warnings.items():
        warn(f"{name}, {_name_lines(lines)}: {warning}")


def _name_lines(lines: Sequence[int]) -> str:
    return f"line {lines[0]}" + f" and {len(lines) - 1:,} more" * (len(lines) > 1)


def _read_rows(text: WorkloadText) -> Iterator[Row]:
    for line, value in _read_values(text):
        try:
            row = parse_row(line, value)
        except ValueError as error:
            raise BadLine(line, str(error)) from None
        if row:
            yield row
        else:
            text.warnings["left out, as a conversation in which the user says nothing"].append(line)


def _read_values(text: WorkloadText) -> Iterator[tuple[int, Any]]:
    if text.suffix in _UNREAD_SUFFIXES:
        raise CommandError(f"{text.path}: {text.suffix} files are not read; save it as JSONL, CSV or plain text")
    first_lines = list(islice(filter(None, map(str.strip, text.peek())), 2))
    if text.suffix in _JSON_SUFFIXES or _starts_json(first_lines):
        return read_json_values(text)
    if text.suffix in _TABLE_SUFFIXES or starts_table(first_lines):
        return read_table(text)
    return ((text.line, prompt) for line in text.lines() if (prompt := line.strip()))


def _starts_json(first_lines: list[str]) -> bool:
    start = "".join(first_lines)
    # A prompt may start with a bracket too, but its line then ends in words.
    is_array = _ARRAY_START.match(start) and (first_lines[0][-1] in '[]{},"' or len(first_lines[0]) > PIECE // 2)
    return bool(is_array or _OBJECT_START.match(start))
