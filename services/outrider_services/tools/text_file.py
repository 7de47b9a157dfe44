"""Turns a user's file into text: UTF-8, or the UTF-16 that its byte order mark announces."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import webencodings

from outrider.errors import StartupError

PIECE = 1 << 16


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def read_text_file(path: Path, max_bytes: int) -> str:
    """Returns the text of a file that the server needs in order to start, or raises StartupError."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise StartupError(f"{path} is larger than the limit of {limit}")
    try:
        return "".join(piece for _, piece in decode_lines(io.BytesIO(content)))
    except BadLine as error:
        raise StartupError(f"{path}, line {error.line}: {error}") from None


def decode_lines(file: io.BufferedIOBase) -> Iterator[tuple[int, str]]:
    """Yields each line's number and text, with LF as its ending. A line longer than `PIECE` may come in pieces."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, rest = 1, ""
    try:
        chunks, _ = webencodings.iter_decode(iter(partial(file.read1, PIECE), b""), "utf-8", errors="strict")
        for chunk in chunks:
            text = rest + newlines.decode(chunk)
            # UTF-32, and UTF-16 with no mark, can decode without an error, but they are then full of zeros.
            if (zero := text.find("\0")) >= 0:
                raise BadLine(number + text.count("\n", 0, zero), "holds a zero byte; save it as UTF-8")
            *lines, rest = text.split("\n")
            for line in lines:
                yield number, line + "\n"
                number += 1
            if len(rest) >= PIECE:
                yield number, rest
                rest = ""
    except UnicodeDecodeError as error:
        before = newlines.decode(error.object[: error.start].decode(error.encoding), final=True)
        raise BadLine(number + before.count("\n"), f"not valid {error.encoding.upper()}; save it as UTF-8") from None
    if rest := rest + newlines.decode("", final=True):
        yield number, rest
