"""Keeps a replica on the draft that the registry names."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from outrider.errors import first_line
from outrider.outputs import BASE_VERSION
from outrider_learning.config import Storage
from outrider_learning.erasure import expire
from outrider_learning.errors import LearningError
from outrider_learning.problem import Problem
from outrider_learning.registry.drafts import Drafts, Version
from outrider_learning.registry.registry import Registry
from outrider_learning.registry.state import State

if TYPE_CHECKING:
    from outrider.swapping import LoadedDraft

logger = logging.getLogger(__name__)

BetweenSteps = Callable[[Callable[[], None]], None]  # runs a call on the engine's thread, and waits for it
_POLL_S = 0.5
_RETRY_LOAD_S = 15
_EXPIRE_PERIOD_S = 3600


class DraftHolder(Protocol):
    def load_draft(self, folder: Path, version: str, on_progress: Callable[[float], None]) -> "LoadedDraft": ...

    def swap_draft(self, draft: "LoadedDraft") -> None: ...


class Follower:
    """Polls rather than listens, so a replica that is late, restarted or was cut off needs nothing special."""

    def __init__(
        self,
        storage: Storage,
        holder: DraftHolder,
        base_draft: Path | None,
        between_steps: BetweenSteps,
        pause: Callable[[], object],
        on_state: Callable[[State], None],
    ) -> None:
        """`pause` is called between the pieces of a load, to let decoding go first."""
        self._storage = storage
        self._holder = holder
        self._base_draft = base_draft
        self._between_steps = between_steps
        self._pause = pause
        self._on_state = on_state
        self._serving: Version | None = None
        self._refused: dict[str, tuple[float, str]] = {}  # by version: when to try it again, and why it failed
        self._epoch = math.inf
        self._num_swaps = 0
        self._problem = Problem("following the registry")
        self._stopping = threading.Event()
        self.has_tried = threading.Event()
        self._thread = threading.Thread(target=self._run, name="draft-follower", daemon=True)
        self._thread.start()

    def status(self) -> dict[str, Any]:
        checksum = self._serving.checksum if self._serving else None
        return {"draft_checksum": checksum, "draft_swaps": self._num_swaps, "draft_error": self._problem.message}

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        registry, next_expiry, retention = None, 0.0, Problem("retention")
        while True:
            with self._problem.catching():
                registry = registry or Registry(self._storage)
                self._follow(registry)
            self.has_tried.set()
            if time.monotonic() > next_expiry:  # here too, because old records age with no trainer running
                next_expiry = time.monotonic() + _EXPIRE_PERIOD_S
                with retention.catching():
                    expire(self._storage)
            if self._stopping.wait(_POLL_S):
                return

    def _follow(self, registry: Registry) -> None:
        state = registry.read()
        self._on_state(state)  # first, so that an on-call switch does not depend on the checkpoint store
        if state.drafts.epoch < self._epoch:  # at first, and if the registry has gone back to an old dump
            registry.reconcile()
            state = registry.read()
        drafts, self._epoch = state.drafts, state.drafts.epoch
        wanted = drafts.find(drafts.active)
        if self._base_draft is None or _identity(wanted) == _identity(self._serving):
            return
        try:
            self._adopt(registry, wanted)
        except Exception:
            if self._serving and not _may_stay(self._serving, drafts):
                self._adopt(registry, None)
            raise

    def _adopt(self, registry: Registry, version: Version | None) -> None:
        name = version.version if version else BASE_VERSION
        if (refusal := self._refused.get(name)) and time.monotonic() < refusal[0]:
            raise LearningError(refusal[1])
        try:
            if version:
                with registry.store.fetch(version, self._storage.downloads, self._pause) as folder:
                    self._swap_in(folder, name, version)
            elif self._base_draft:
                self._swap_in(self._base_draft, name, None)
        except Exception as error:  # whatever the cause, loading over and over would slow decoding down
            self._refused[name] = time.monotonic() + _RETRY_LOAD_S, first_line(error)
            raise

    def _pause_in_load(self, fraction: float) -> None:
        self._pause()

    def _swap_in(self, folder: Path, name: str, version: Version | None) -> None:
        loaded = self._holder.load_draft(folder, name, self._pause_in_load)

        def swap() -> None:
            self._holder.swap_draft(loaded)
            self._serving = version
            self._num_swaps += 1

        self._between_steps(swap)
        loaded.replaced = None  # frees the old weights, on this thread
        logger.info("now drafting with %s", name)


def _identity(version: Version | None) -> tuple[str, str] | None:
    return (version.version, version.checksum) if version else None


def _may_stay(serving: Version, drafts: Drafts) -> bool:
    listed = drafts.find(serving.version)
    return listed is not None and listed.state == "promoted"
