"""Reads one of a model's files, and says what is wrong with one that cannot be read. It does not import torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from outrider.errors import StartupError, first_line

MAX_SETTINGS_BYTES = 32 << 20  # a config that lists a large vocabulary's added tokens takes a few MB
MAX_VOCABULARY_BYTES = 256 << 20
_MAX_DEPTH = 64  # transformers copies a config recursively
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_POINTER_START = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str  # as its file format names it
    shape: tuple[int, ...]
    start: int  # in the file
    end: int
    corner: tuple[int, ...] | None  # in a distributed checkpoint, where this piece begins in the whole tensor


def check_file(path: Path, max_bytes: int | None = None) -> None:
    """Refuses what an unfinished download or clone leaves in a file's place."""
    try:
        if path.is_symlink() and not path.exists():
            raise StartupError(f"{path} is a link to {path.readlink()}, which does not exist")
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file")
        with path.open("rb") as file:
            start, size = file.read(len(_POINTER_START)), path.stat().st_size
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    if start == _POINTER_START:
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    if max_bytes and size > max_bytes:
        raise StartupError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    check_file(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8; save it as UTF-8") from error
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    text, too_deep = read_text(path, max_bytes), f"{path} is nested deeper than the limit of {_MAX_DEPTH} levels"
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise StartupError(f"{path} is cut short: its JSON ends too early; download or copy it again") from error
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    except ValueError as error:
        raise StartupError(f"{path} has a number longer than the limit of 4300 digits") from error
    except RecursionError:
        raise StartupError(too_deep) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise StartupError(too_deep)
    return content


def list_tensors(path: Path) -> list[StoredTensor]:
    """Reads the header of a safetensors file, once the library has checked that against the file."""
    check_file(path)
    try:
        with safe_open(path, "numpy"):
            return _read_header(path)
    except (OSError, SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = _find_damage(path) or f"is not a valid safetensors file: {first_line(error):.200}"
        raise StartupError(f"{path} {cause}") from error


def _read_header(path: Path) -> list[StoredTensor]:
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        data_start = file.tell()
    pieces = json.loads((header.pop("__metadata__", None) or {}).get("DCP_SHARDING_INFO", "{}"))
    tensors = []
    for name, entry in header.items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        corner = tuple(map(int, pieces[name]["saved_offsets"])) if name in pieces else None
        tensors.append(StoredTensor(path, name, entry["dtype"], tuple(entry["shape"]), start, end, corner))
    return tensors


def _find_damage(path: Path) -> str | None:
    with path.open("rb") as file:
        start, size = file.read(9), path.stat().st_size
    if start.startswith(b"PK\x03\x04"):
        return "is a zip archive, as torch.save writes them; only safetensors weights are loaded"
    if start.startswith(b"GGUF"):
        return "is a GGUF file; give its own path as the model"
    if start.lower().startswith((b"<!doctype", b"<html")):
        return "is a web page that was saved in the file's place; download it again"
    if size < 10 or (start.endswith(b"{") and size < 8 + int.from_bytes(start[:8], "little")):
        return f"is cut short, at {size:,} bytes; download or copy it again"
    try:
        needed = max(tensor.end for tensor in _read_header(path))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return f"is cut short, at {size:,} of {needed:,} bytes; download or copy it again" if size < needed else None
