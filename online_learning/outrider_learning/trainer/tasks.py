"""What the supervisor hands to a worker process, and what comes back. Records travel as their encoded payloads."""

import errno
import os
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from outrider.lineage import MODEL
from outrider_learning.config import Storage, Training
from outrider_learning.registry.drafts import Comparison, Version

Phase = Literal["loading", "training", "scoring", "storing"]


@dataclass(frozen=True)
class Train:
    """Distil a candidate from the parent, and store it if it passes the gate. A parent of None is the base draft."""

    job_id: str
    name: str
    parent: Version | None
    records: list[bytes]
    held_out: list[bytes]
    data_until: float
    lineage: str = MODEL
    outsiders: list[bytes] = field(default_factory=list)  # for a domain: requests that are not in it
    num_new: int = 0  # of the records; the rest are replayed
    num_left: int = 0  # new prompts that did not fit
    num_deferred: int = 0  # prompts of rejected jobs that did not fit either


@dataclass(frozen=True)
class Watch:
    """Compare a version with its predecessor on requests that it served."""

    version: Version
    parent: Version | None
    records: list[bytes]
    num_served: int

    @property
    def lineage(self) -> str:
        return self.version.lineage


@dataclass(frozen=True)
class Orders:
    storage: Storage
    training: Training
    task: Train | Watch


class Progress(BaseModel):
    """The worker sends all of it each time that any of it changes."""

    phase: Phase = "loading"
    fraction: float = 0.0
    tokens: int | None = None
    final_loss: float | None = None
    comparison: Comparison | None = None
    stored: Version | None = None
    error: str | None = None
    damaged: str | None = None  # the version whose checkpoint caused the error
    is_done: bool = False

    @property
    def lacked_room(self) -> bool:
        """By the error's words, because safetensors and the object stores raise types of their own."""
        return any(os.strerror(code) in (self.error or "") for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
