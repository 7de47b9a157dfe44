"""Creates folders that only their owner can read, because they hold users' text."""

from pathlib import Path


def make_private_folder(path: Path) -> None:
    """Gives mode 700 to every folder that it creates, which `mkdir(parents=True)` does only for the last."""
    if not path.is_dir():
        make_private_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
