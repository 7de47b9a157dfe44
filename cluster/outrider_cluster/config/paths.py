"""Paths that depend on the user's home folder."""

import os
from pathlib import Path

from outrider.errors import StartupError


def home_folder() -> Path:
    """Returns the home folder, or / for a user with neither HOME nor an account, as in a container."""
    try:
        return Path.home().absolute()
    except RuntimeError:
        return Path("/")


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or home_folder() / ".local/state") / "outrider"


def expand_home(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise StartupError(f"{path} starts with the home folder of an unknown user") from error
