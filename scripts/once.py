"""Runs a set-up step once, even if it is interrupted or two processes ask at the same time."""

import fcntl
import hashlib
from collections.abc import Callable
from pathlib import Path


def run_once(step: Callable[[], None], inputs: object, stamp: Path) -> None:
    """The stamp is written last, and holds a hash of the inputs, so a change in them runs the step again."""
    wanted = hashlib.sha256(repr(inputs).encode()).hexdigest()
    stamp.parent.mkdir(parents=True, exist_ok=True)
    with stamp.with_name(f"{stamp.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            stamp.unlink(missing_ok=True)
            step()
            stamp.write_text(wanted)
