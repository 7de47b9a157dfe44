"""What the supervisor hands to a worker process, and what comes back. Records travel as their encoded payloads."""

import errno
import hashlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from outrider.names import MODEL
from outrider.outputs import BASE_VERSION
from outrider_learning.config import Storage, Training
from outrider_learning.log.record import decode
from outrider_learning.registry.drafts import Comparison, Version

Phase = Literal["loading", "training", "scoring", "storing"]


@dataclass(frozen=True)
class TrainingTask:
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

    def describe(self, weights: Path, comparison: Comparison, deployment: str | None) -> Version:
        with weights.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        oldest = self._find_oldest_requests()
        return Version(
            version=self.name,
            lineage=self.lineage,
            parent=self.parent.version if self.parent else BASE_VERSION,
            created=time.time(),
            checksum=checksum,
            tenants=sorted(oldest),
            oldest=oldest,
            deployment=deployment,
            data_until=self.data_until,
            held_out=comparison,
        )

    def _find_oldest_requests(self) -> dict[str, float]:
        """When each tenant's first request arrived, of those that the candidate will have learned or be routed by."""
        oldest = self.parent.oldest_requests() if self.parent else {}
        learned = list(map(decode, self.records))
        tenants = {record.tenant for record in learned}
        for record in (*learned, *map(decode, self.outsiders)):
            if record.tenant in tenants:
                oldest[record.tenant] = min(record.created, oldest.get(record.tenant, record.created))
        return oldest


@dataclass(frozen=True)
class RollbackCheck:
    """Compare a version with its predecessor on requests that it served."""

    version: Version
    parent: Version | None
    records: list[bytes]
    num_served: int

    @property
    def lineage(self) -> str:
        return self.version.lineage


def find_tenants(task: TrainingTask | RollbackCheck) -> frozenset[str]:
    """Whose records the task holds."""
    others = [*task.held_out, *task.outsiders] if isinstance(task, TrainingTask) else []
    return frozenset(decode(payload).tenant for payload in (*task.records, *others))


@dataclass(frozen=True)
class WorkerConfig:
    storage: Storage
    training: Training
    task: TrainingTask | RollbackCheck


class Progress(BaseModel):
    """The worker sends all of it each time that any of it changes."""

    phase: Phase = "loading"
    fraction: float = 0.0
    tokens: int | None = None
    final_loss: float | None = None
    comparison: Comparison | None = None
    stored: Version | None = None
    error: str | None = None
    lacked_store: bool = False
    damaged: str | None = None  # the version whose checkpoint caused the error
    is_done: bool = False

    @property
    def must_wait(self) -> bool:
        """Its error says nothing about the job."""
        return self.lacked_store or self.lacked_room

    @property
    def lacked_room(self) -> bool:
        """By the error's words, because safetensors and the object stores raise types of their own."""
        return any(os.strerror(code) in (self.error or "") for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
