"""Keeps safetensors files open between reads, for checkpoints with a tensor for each expert.

Opening a file parses its whole header, so opening it for each tensor takes time quadratic in their number. But the
pages that were read count as the process's memory while a file stays open, so the files are closed now and then.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from outrider.model_files.json_files import StoredTensor

_MANY_TENSORS = 2048  # more than any dense model has
_BYTES_BETWEEN_CLOSES = 256 << 20


class OpenFiles:
    def __init__(self, num_tensors: int) -> None:
        self._allowance = _BYTES_BETWEEN_CLOSES if num_tensors > _MANY_TENSORS else 0
        self._files: dict[Path, Any] = {}
        self._bytes_read = 0

    def map(self, pieces: Iterable[StoredTensor]) -> dict[StoredTensor, Any]:
        """Returns the tensors. They share one mapping of each file, which lasts as long as any of them does."""
        files, self._files, tensors = self._files, {}, {}
        for piece in pieces:
            if piece.path not in files:
                files[piece.path] = safe_open(piece.path, "pt")
            tensors[piece] = files[piece.path].get_tensor(piece.name)
            self._bytes_read += piece.end - piece.start
        if self._bytes_read < self._allowance:
            self._files = files
        else:
            self._bytes_read = 0
        return tensors
