"""Reads the weights into the system's file cache while Ray starts, so that the target does not wait for the disk."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path

from outrider.model_files.layout import weight_files
from outrider.resources import available_memory

_BUFFER_BYTES = 1 << 20


def start_readahead(models: Sequence[Path]) -> None:
    files = [file for model in models for file in weight_files(model)]
    if 2 * sum(file.stat().st_size for file in files) < available_memory():  # or loading would evict them unread
        threading.Thread(target=_read, args=[files], name="readahead", daemon=True).start()


def _read(files: Sequence[Path]) -> None:
    buffer = bytearray(_BUFFER_BYTES)
    for file in files:
        with contextlib.suppress(OSError), file.open("rb", buffering=0) as stream:  # the target reports what is wrong
            while stream.readinto(buffer):
                pass
