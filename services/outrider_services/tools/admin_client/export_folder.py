"""Fills a folder with all of an export's files or none, for its owner alone: a draft can memorise what it learned."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outrider_services.tools.errors import CommandError

_PARTIAL = ".partial-"
_FILES, _MOVING = "files", "moving"  # in the temporary folder: the files, and the list of those being moved out


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder to write to. Its files move into `folder` unless the block raises."""
    if folder.exists() and not folder.is_dir():
        raise _occupied(folder)
    for missing in [path for path in (*reversed(folder.parents), folder) if not path.exists()]:
        missing.mkdir(0o700, exist_ok=True)
    with _locking(folder):
        for leftover in folder.glob(f"{_PARTIAL}*"):
            if leftover.is_dir() and not leftover.is_symlink():
                _clear(leftover)
        if any(folder.iterdir()):
            raise _occupied(folder)
        with suppress(PermissionError):  # a mounted volume may be another user's; what is put in it is still private
            folder.chmod(0o700)
        partial = Path(tempfile.mkdtemp(dir=folder, prefix=_PARTIAL))
        try:
            (partial / _FILES).mkdir()
            yield partial / _FILES
            _move_out(partial)
        finally:
            _clear(partial)


@contextmanager
def _locking(folder: Path) -> Iterator[None]:
    """The lock ends with its process, which tells a dead export's files from a live one's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another export is writing to {folder}") from None
        except OSError:  # some network file systems cannot lock a folder
            pass
        yield
    finally:
        os.close(descriptor)


def _move_out(partial: Path) -> None:
    for path in (partial / _FILES).rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    paths = list((partial / _FILES).iterdir())
    (partial / _MOVING).write_text("/".join(path.name for path in paths))
    for path in paths:
        path.rename(partial.parent / path.name)
    (partial / _MOVING).unlink()


def _clear(partial: Path) -> None:
    """Deletes a temporary folder, and whatever an unfinished move has already taken out of it."""
    moved = (partial / _MOVING).read_text().split("/") if (partial / _MOVING).is_file() else []
    for path in list(partial.parent.iterdir()):
        if path.name in moved and not (partial / _FILES / path.name).exists():
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
    shutil.rmtree(partial)


def _occupied(folder: Path) -> CommandError:
    return CommandError(f"{folder} exists and is not an empty folder")
