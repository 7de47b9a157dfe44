"""The versions of the drafts, and the rules for which of them serves."""

from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import BaseModel

from outrider.names import MODEL, split_lineage
from outrider.outputs import BASE_VERSION
from outrider_learning.errors import Conflict, NotFound

_KEPT_CHECKPOINTS = 5
_KEPT_HISTORY = 50


class Comparison(BaseModel):
    """A draft against its parent on the same requests. Acceptance is top-1 agreement where a request was greedy."""

    acceptance: float
    parent_acceptance: float
    standard_error: float  # of the difference
    prompts: int
    tokens: int

    @property
    def gain(self) -> float:
        return self.acceptance - self.parent_acceptance

    def __str__(self) -> str:
        return f"acceptance {self.acceptance:.3f} against {self.parent_acceptance:.3f}, on {self.prompts} prompts"


class Version(BaseModel):
    version: str
    lineage: str = MODEL
    parent: str  # for a domain's first version, the shared draft's
    created: float
    checksum: str  # SHA-256 of the weights
    tenants: list[str]  # whose requests it, or any ancestor, was trained on
    oldest: dict[str, float] = {}  # when the oldest of each one's requests arrived
    deployment: str | None = None  # that trained it; 7a5ff5d did not say
    data_until: float  # records that reached the buffer later are new to it
    held_out: Comparison
    live: Comparison | None = None  # on requests that it served
    watched: int = 0  # how many of those there were, at the last such comparison
    state: Literal["promoted", "rolled_back", "purged"] = "promoted"
    reason: str | None = None
    stored: bool = True

    def oldest_requests(self) -> dict[str, float]:
        """7a5ff5d did not note them. Every purge that concerns one of its versions is later than that one's data."""
        return {tenant: self.oldest.get(tenant, self.data_until) for tenant in self.tenants}

    def find_purged(self, purges: Mapping[str, float]) -> str | None:
        """A tenant whose purged requests it has learned."""
        return next((name for name, oldest in self.oldest_requests().items() if oldest <= purges.get(name, -1)), None)


class Drafts(BaseModel):
    """Versions are numbered across all lineages. In a domain's lineage, the base stands for the shared draft."""

    epoch: int = 0  # counts changes, so that the newer of two copies is known
    heads: dict[str, str] = {}  # by lineage; it serves unless another is pinned
    pins: dict[str, str] = {}
    versions: list[Version] = []  # oldest first, without the base
    last_number: int = 0
    purges: dict[str, float] = {}  # those that 7a5ff5d made, from which the deployment's first record takes them

    def head(self, lineage: str = MODEL) -> str:
        return self.heads.get(lineage, BASE_VERSION)

    def active(self, lineage: str = MODEL) -> str:
        return self.pins.get(lineage) or self.head(lineage)

    def resolve(self, lineage: str, name: str) -> Version | None:
        """The weights that a name stands for. None is the drafter's own base."""
        drafter, domain = split_lineage(lineage)
        return self.find(self.active(drafter) if domain and name == BASE_VERSION else name)

    def domain_lineages(self, drafter: str) -> list[str]:
        """Those that have a draft of their own, or are pinned."""
        taken = [*(lineage for lineage, name in self.heads.items() if name != BASE_VERSION), *self.pins]
        return [lineage for lineage in dict.fromkeys(taken) if lineage.startswith(f"{drafter}/")]

    def find(self, name: str) -> Version | None:
        return next((version for version in self.versions if version.version == name), None)

    def lists(self, version: Version) -> bool:
        """These very weights, and not another deployment's of the same name."""
        return (own := self.find(version.version)) is not None and own.checksum == version.checksum

    def require_stored(self, name: str) -> None:
        version = self.find(name)
        if version is None and name != BASE_VERSION:
            raise NotFound(f"there is no draft {name!r:.100}")
        if version and not version.stored:
            raise Conflict(f"{name} was {'purged' if version.state == 'purged' else 'pruned'}; its weights are gone")

    def previous(self, name: str) -> str:
        """The nearest ancestor in its lineage that may serve."""
        first = version = self.find(name)
        while first and (version := version and self.find(version.parent)) and version.lineage == first.lineage:
            if version.state == "promoted" and version.stored:
                return version.version
        return BASE_VERSION

    def reserve_name(self) -> str:
        self.last_number += 1
        return f"v{self.last_number}"

    def has_reserved(self, name: str) -> bool:
        return int(name[1:]) <= self.last_number

    def promote(self, version: Version) -> None:
        lineage, parent = version.lineage, self.find(version.parent)
        if lineage in self.pins:
            raise Conflict(f"{self.pins[lineage]} is pinned")
        if self.find(version.version):
            raise Conflict(f"{version.version} has had its turn")
        if self.head(lineage) != (BASE_VERSION if parent and parent.lineage != lineage else version.parent):
            raise Conflict(f"it was trained from {version.parent}, but {self.head(lineage)} has become active since")
        self.versions.append(version)
        self.heads[lineage] = version.version
        self._prune(lineage)

    def roll_back(self, reason: str, expected: str | None = None, lineage: str = MODEL) -> None:
        """An `expected` version settles the lineage."""
        lineage = self._lineage_of(expected, lineage)
        head = self.head(lineage)
        if lineage in self.pins:
            raise Conflict(f"{self.pins[lineage]} is pinned; unpin it first")
        if expected not in (None, head):
            raise Conflict(f"{head} is active, not {expected!r:.100}")
        if (version := self.find(head)) is None:
            raise Conflict("the base draft is active; there is nothing to roll back")
        version.state, version.reason = "rolled_back", reason
        self.heads[lineage] = self.previous(head)

    def pin(self, name: str, lineage: str = MODEL) -> None:
        """`lineage` matters only for the base."""
        self.require_stored(name)
        self.pins[self._lineage_of(name, lineage)] = name

    def activate(self, name: str, lineage: str = MODEL) -> None:
        """Unlike a pin, it lets learning go on from there."""
        self.require_stored(name)
        lineage = self._lineage_of(name, lineage)
        if version := self.find(name):
            version.state, version.reason = "promoted", None
        self.heads[lineage] = name
        self.unpin(lineage)

    def adopt(self, version: Version) -> None:
        """Another deployment's version, as a child of the base. It replaces one of ours whose files it has replaced."""
        self.abandon([version.version])
        others = [own for own in self.versions if own.version != version.version]
        self.versions = [*others, version.model_copy(update={"parent": BASE_VERSION})]
        self.last_number = max(self.last_number, int(version.version[1:]))

    def unpin(self, lineage: str = MODEL) -> None:
        self.pins.pop(lineage, None)

    def purge(self, purges: Mapping[str, float]) -> list[str]:
        """Returns the versions that this retires. Erasure beats even a pin."""
        names = []
        for version in self.versions:
            if version.state != "purged" and (tenant := version.find_purged(purges)):
                version.state, version.reason, version.stored = "purged", f"trained on requests of {tenant}", False
                names.append(version.version)
        self.abandon(names)
        return names

    def abandon(self, names: Collection[str]) -> None:
        """Moves every head and pin off versions whose weights are gone."""
        self.pins = {lineage: name for lineage, name in self.pins.items() if name not in names}
        self.heads = {lineage: self.previous(name) if name in names else name for lineage, name in self.heads.items()}

    def _lineage_of(self, name: str | None, default: str) -> str:
        version = self.find(name or BASE_VERSION)
        return version.lineage if version else default

    def _prune(self, lineage: str) -> None:
        own = [version for version in self.versions if version.lineage == lineage]
        newest = [version.version for version in own if version.stored][-_KEPT_CHECKPOINTS:]
        kept = {*newest, self.head(lineage), self.previous(self.head(lineage)), self.pins.get(lineage)}
        for version in own:
            version.stored &= version.version in kept
        old, recent = self.versions[:-_KEPT_HISTORY], self.versions[-_KEPT_HISTORY:]
        self.versions = [version for version in old if version.stored] + recent
