"""Creates folders that only their owner can read, because they hold users' text."""

from pathlib import Path


def make_private_folder(path: Path) -> None:
    """Unlike `mkdir(parents=True)`, it gives the mode to every folder that it makes."""
    if not path.is_dir():
        make_private_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
