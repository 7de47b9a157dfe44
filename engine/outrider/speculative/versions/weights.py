"""Replaces a drafter's weights while it serves: a slow load on any thread, then an instant swap."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Protocol, Self

from outrider.errors import StartupError
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import ModelConfig
from outrider.names import SHARED, join_lineage
from outrider.outputs import BASE_VERSION
from outrider.runner.model_runner import ModelRunner
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.speculative.versions.domains import Signature, read_routing


class Swappable(ModelRunner, Protocol):
    def with_weights(self, checkpoint: Any, on_progress: Callable[[float], None]) -> Self: ...

    def swap_weights(self, twin: Self) -> tuple[Self, Self]: ...


@dataclass
class LoadedDraft:
    drafter: str
    domain: str
    version: str
    runner: Swappable | None
    signatures: dict[str, Signature] = field(default_factory=dict)  # by tenant
    # Set by the swap, so that the old weights are freed by whoever drops this record, and not between two steps.
    replaced: ModelRunner | None = None

    @property
    def lineage(self) -> str:
        return join_lineage(self.drafter, self.domain)


class DraftWeights:
    def __init__(
        self, name: str, drafter: TrainedDrafter, runner: Swappable, open_weights: Callable[[Path], object]
    ) -> None:
        """Every version shares the cache of `runner`. `open_weights` refuses a folder that cannot stand in."""
        self.versions = {SHARED: BASE_VERSION}  # by domain
        self.signatures: dict[str, dict[str, Signature]] = {}  # by domain, then tenant
        self.max_domains = 0
        self._name = name
        self._drafter = drafter
        self._runners = {SHARED: runner}
        self._open_weights = open_weights

    def load(
        self,
        folder: str | Path | None,
        version: str,
        on_progress: Callable[[float], None],
        domain: str = SHARED,
        tenants: Collection[str] = (),
    ) -> LoadedDraft:
        if folder is None:
            return LoadedDraft(self._name, domain, version, None)
        if domain not in self._runners and len(self._runners) > self.max_domains:
            raise StartupError(f"no room for the domain {domain}: domain_memory_gb holds {self.max_domains} drafts")
        runner = self._runners[SHARED].with_weights(self._open_weights(Path(folder)), on_progress)
        return LoadedDraft(self._name, domain, version, runner, read_routing(Path(folder), tenants) if domain else {})

    def swap(self, draft: LoadedDraft) -> None:
        domain, runner = draft.domain, draft.runner
        if runner and (old := self._runners.get(domain)):
            runner, draft.replaced = old.swap_weights(runner)
        self._drafter.swap(runner, domain)
        self.versions[domain] = draft.version
        self.signatures.pop(domain, None)
        if draft.signatures:
            self.signatures[domain] = draft.signatures
        if runner:
            self._runners[domain] = runner
        elif domain:
            draft.replaced = self._runners.pop(domain, None)
            del self.versions[domain]


def open_successor(folder: str | Path, config: ModelConfig) -> Checkpoint:
    """A checkpoint that can stand in for a draft of this architecture. Reading it refuses NaN."""
    checkpoint = Checkpoint(folder, require_finite=True)
    require_same_fields(folder, checkpoint.config, config)
    return checkpoint


def require_same_fields(folder: str | Path, found: Any, expected: Any) -> None:
    for name in (each.name for each in fields(expected) if each.compare):
        if getattr(found, name) != getattr(expected, name):
            raise StartupError(f"{folder} does not fit the draft model: its {name} differs")
