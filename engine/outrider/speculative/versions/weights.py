"""Replaces a drafter's weights while it serves: a slow load on any thread, then an instant swap."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from outrider.core.scope import name_owner
from outrider.errors import StartupError
from outrider.names import SHARED, is_adapter_domain, join_lineage
from outrider.outputs import BASE_VERSION
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.trained import PromptCheck, Swappable
from outrider.speculative.versions.domains import Signature, read_routing
from outrider.speculative.versions.familiarity import is_familiar, read_kinds


@dataclass
class LoadedDraft:
    drafter: str
    domain: str
    version: str
    runner: SwappableRunner | None  # None returns a drafter to its base, and a domain to the shared draft
    signatures: dict[str, Signature] = field(default_factory=dict)  # of a domain's draft, by tenant
    prompt_checks: dict[bytes, PromptCheck] = field(default_factory=dict)  # of the shared draft, by owner
    # Set by the swap, so that the old weights are freed by whoever drops this record, and not between two steps.
    replaced: SwappableRunner | None = None

    @property
    def lineage(self) -> str:
        return join_lineage(self.drafter, self.domain)


class DraftWeights:
    """The versions that one drafter serves: its base, one for all traffic, and one for each of up to `max_domains`."""

    def __init__(self, name: str, swappable: Swappable, max_domains: int = 0) -> None:
        self.versions = {SHARED: BASE_VERSION}  # by domain
        self.signatures: dict[str, dict[str, Signature]] = {}  # by domain, then tenant
        self._name = name
        self._max_domains = max_domains
        # The shared runner is kept here too, because an untrained head does not serve with its own.
        self._drafter, self._shared_runner, self._open_replacement = swappable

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
        if domain not in self.versions and len(self.versions) > self._max_domains:
            raise StartupError(f"no room for the domain {domain}: domain_memory_gb holds {self._max_domains} drafts")
        weights, old = self._open_replacement(Path(folder)), self._find_runner(domain)
        runner = (old or self._shared_runner).with_weights(weights, on_progress, is_additional=old is None)
        if is_adapter_domain(domain):  # only the adapter's own requests use it, whatever their wording
            return LoadedDraft(self._name, domain, version, runner)
        if domain:
            return LoadedDraft(self._name, domain, version, runner, read_routing(Path(folder), tenants))
        checks: dict[bytes, PromptCheck] = {
            name_owner(tenant): partial(is_familiar, kinds=kinds) for tenant, kinds in read_kinds(Path(folder)).items()
        }
        return LoadedDraft(self._name, domain, version, runner, prompt_checks=checks)

    def swap(self, draft: LoadedDraft) -> None:
        domain, runner = draft.domain, draft.runner
        draft.replaced = old = self._find_runner(domain)
        if runner and old:
            runner, draft.replaced = old.swap_weights(runner)
        elif not runner and not domain:
            runner = self._drafter.base
        self._drafter.swap(runner, domain)
        self.versions[domain] = draft.version
        self.signatures.pop(domain, None)
        if draft.signatures:
            self.signatures[domain] = draft.signatures
        if not domain:
            self._shared_runner, self._drafter.prompt_checks = runner or self._shared_runner, draft.prompt_checks
        elif not runner:
            del self.versions[domain]

    def forget_kinds(self, owner: bytes) -> None:
        self._drafter.prompt_checks.pop(owner, None)

    def _find_runner(self, domain: str) -> SwappableRunner | None:
        """Returns the runner that the domain's next version replaces. On a GPU that overwrites its weights."""
        runner = self._drafter.runners.get(domain) if domain else self._shared_runner
        return None if runner is self._drafter.base else runner
