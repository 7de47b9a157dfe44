"""Folders that only their owner can read."""

import tempfile
from pathlib import Path


def make_private_folder(path: Path) -> None:
    """Unlike `mkdir(parents=True)`, it gives the mode to every folder that it makes."""
    if not path.is_dir():
        make_private_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)


def temporary_folder(parent: Path) -> tempfile.TemporaryDirectory[str]:
    """Inside the state folder, where a purge finds whatever a killed process has left."""
    make_private_folder(parent)
    return tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
