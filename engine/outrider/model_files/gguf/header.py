"""Parses one GGUF file with the gguf package, and checks every count and size in it against the file."""

import struct
from array import array
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, quants

from outrider.errors import StartupError, first_line
from outrider.model_files.gguf.metadata import LENGTH_BYTES, Metadata, Strings
from outrider.model_files.json_files import MAX_VOCABULARY_BYTES, StoredTensor

_VERSIONS = (2, 3)
_MAX_ENTRIES = 1 << 16  # keys, and tensors
_MAX_LIST_LENGTH = 1 << 22
_MAX_DIMENSIONS = 4
_START = struct.Struct("<4sIQQ")  # the magic, the version, and the numbers of tensors and keys
_LENGTH = struct.Struct("<Q")


def read_header(path: Path) -> tuple[Metadata, list[StoredTensor]]:
    """Each tensor has its GGUF name and type, and its shape in NumPy's order."""
    try:
        _check_start(path)
        reader = _Reader(path)
        values = {key: _read_value(reader, field) for key, field in reader.fields.items()}
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, ValueError) as error:
        raise _damaged(path, first_line(error)) from error
    return Metadata(path, values), reader.stored


class _Reader(GGUFReader):
    """GGUFReader trusts every count, and makes arrays for each item of a list: ten seconds for a large vocabulary."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.lists: dict[int, Any] = {}  # by the id of the array that stands for each in its field
        self.stored: list[StoredTensor] = []
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, start = GGUFValueType(self._get(orig_offs, np.uint32)[0]), orig_offs + 12
        if (count := int(self._get(orig_offs + 4, np.uint64)[0])) > _MAX_LIST_LENGTH:
            raise ValueError(f"a list in its header has {count:,} items")
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its header has a list of lists")
        if kind == GGUFValueType.STRING:
            starts = self._find_strings(start, count)
            part = self._get(start, np.uint8, starts[-1])
            self.lists[id(part)] = Strings(part.tobytes(), starts)
        else:
            part = self._get(start, self.gguf_scalar_to_np[kind], count)
            self.lists[id(part)] = part.copy()
        return start - orig_offs + part.nbytes, [part], [0], [GGUFValueType.ARRAY, kind]

    def _find_strings(self, start: int, count: int) -> "array[int]":
        view, starts, end = self.data.data[start:MAX_VOCABULARY_BYTES], array("Q", [0]), 0
        try:
            for _ in range(count):
                end += LENGTH_BYTES + _LENGTH.unpack_from(view, end)[0]
                starts.append(end)
        except (struct.error, OverflowError):
            self._require(start + end + LENGTH_BYTES)
        return starts

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Tensors lie end to end. So a wrong size, type or offset shows as a gap or an overlap."""
        end, alignment = int(start_offs), int(self.alignment)
        for tensor in sorted((self._describe(field, end) for field in fields), key=lambda tensor: tensor.start):
            if tensor.start != -(-end // alignment) * alignment:
                raise ValueError(f"the tensor {tensor.name!r:.100} does not start where the one before it ends")
            self.stored.append(tensor)
            end = tensor.end
        if self.stored and end > len(self.data):
            raise _cut_short(self._path, f"{len(self.data):,} of {end:,}")
        if self.stored and len(self.data) - end >= alignment:
            raise ValueError(f"it has {len(self.data) - end:,} bytes after its last tensor")

    def _describe(self, field: ReaderField, data_start: int) -> StoredTensor:
        *_, dimensions, (number,), (offset,) = field.parts
        name = f"{field.name!r:.100}"
        if not 1 <= len(dimensions) <= _MAX_DIMENSIONS or not dimensions.all():
            raise ValueError(f"the tensor {name} has no valid shape")
        kind = next((kind for kind in GGMLQuantizationType if kind == int(number)), None)
        if kind is None or not _can_dequantize(kind):
            shown = kind.name if kind else f"the unknown type {number}"
            raise StartupError(f"{self._path} stores {name} as {shown}, which the gguf package cannot dequantize")
        shape, (block_weights, block_bytes) = tuple(dimensions[::-1].tolist()), GGML_QUANT_SIZES[kind]
        if shape[-1] % block_weights:
            raise ValueError(f"the rows of {name} are not whole blocks of {kind.name}")
        start, size = data_start + int(offset), prod(shape) // block_weights * block_bytes
        return StoredTensor(self._path, field.name, kind.name, shape, start, start + size, None)

    def _require(self, end: int) -> None:
        if end > MAX_VOCABULARY_BYTES:
            raise ValueError(f"a size in its header goes past the limit of {MAX_VOCABULARY_BYTES >> 20} MiB")
        if end > len(self.data):
            raise _cut_short(self._path, f"{len(self.data):,} of at least {end:,}")


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(_START.size)
    if len(start) < _START.size:
        raise _cut_short(path, str(len(start)))
    _, version, *counts = _START.unpack(start)
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise StartupError(f"{path} is a big-endian GGUF file; only little-endian ones are loaded")
    if version not in _VERSIONS:
        raise StartupError(f"{path} has GGUF version {version}; supported are 2 and 3")
    if max(counts) > _MAX_ENTRIES:
        raise _damaged(path, "it claims {:,} tensors and {:,} keys".format(*counts))


def _read_value(reader: _Reader, field: ReaderField) -> Any:
    """Copies the value, so that nothing keeps the file mapped."""
    if field.types[0] == GGUFValueType.ARRAY:
        return reader.lists[id(field.parts[-1])]
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # the shortest decimal that rounds to it, as the original config had
    if field.types[0] == GGUFValueType.STRING and not field.name.startswith("tokenizer."):
        return field.parts[-1].tobytes().decode(errors="replace")  # an author's name need not stop a start
    return field.contents()


def _can_dequantize(kind: GGMLQuantizationType) -> bool:
    return kind.name in ("F32", "F16") or hasattr(getattr(quants, kind.name, None), "dequantize")


def _cut_short(path: Path, size: str) -> StartupError:
    return StartupError(f"{path} is cut short, at {size} bytes; download or copy it again")


def _damaged(path: Path, cause: str) -> StartupError:
    return StartupError(f"{path} is damaged: {ascii(cause)[1:-1] if not cause.isprintable() else cause:.200}")
