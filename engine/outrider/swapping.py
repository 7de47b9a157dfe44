"""Replaces the draft model's weights while it serves: a slow load on any thread, then an instant swap."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

from outrider.drafters.model import ModelDrafter
from outrider.errors import StartupError
from outrider.executor import Executor, LocalExecutor
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import ModelConfig


@dataclass
class LoadedDraft:
    version: str
    executor: LocalExecutor
    # Set by the swap, so that the old weights are freed by whoever drops this record, and not between two steps.
    replaced: Executor | None = None


class DraftSlot:
    def __init__(self, drafter: ModelDrafter, executor: LocalExecutor, config: ModelConfig) -> None:
        self._drafter = drafter
        self._executor = executor
        self._config = config

    def load(self, folder: str | Path, version: str, on_progress: Callable[[float], None]) -> LoadedDraft:
        return LoadedDraft(version, self._executor.with_weights(open_successor(folder, self._config), on_progress))

    def swap(self, draft: LoadedDraft) -> None:
        self._executor, draft.replaced = self._executor.hand_over(draft.executor)
        self._drafter.swap(self._executor)


def open_successor(folder: str | Path, config: ModelConfig) -> Checkpoint:
    """A checkpoint that can stand in for a draft of this architecture. Reading it refuses NaN."""
    checkpoint = Checkpoint(folder, require_finite=True)
    for field in fields(config):
        if field.name != "end_tokens" and getattr(checkpoint.config, field.name) != getattr(config, field.name):
            raise StartupError(f"{folder} does not fit the draft model: its {field.name} differs")
    return checkpoint
