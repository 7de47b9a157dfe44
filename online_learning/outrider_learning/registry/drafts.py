"""The versions of the draft, and the rules for which of them serves."""

from typing import Literal

from pydantic import BaseModel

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
    parent: str
    created: float
    checksum: str  # SHA-256 of the weights
    tenants: list[str]  # whose requests it, or any ancestor, was trained on
    data_until: float  # records that reached the buffer later are new to it
    held_out: Comparison
    live: Comparison | None = None  # on requests that it served
    watched: int = 0  # how many of those there were, at the last such comparison
    state: Literal["promoted", "rolled_back", "purged"] = "promoted"
    reason: str | None = None
    stored: bool = True


class Drafts(BaseModel):
    epoch: int = 0  # counts changes, so that the newer of two copies is known
    head: str = BASE_VERSION  # serves unless another is pinned
    pinned: str | None = None
    versions: list[Version] = []  # oldest first, without the base
    last_number: int = 0
    purges: dict[str, float] = {}  # each tenant's latest

    @property
    def active(self) -> str:
        return self.pinned or self.head

    def find(self, name: str) -> Version | None:
        return next((version for version in self.versions if version.version == name), None)

    def require_stored(self, name: str) -> None:
        version = self.find(name)
        if version is None and name != BASE_VERSION:
            raise NotFound(f"there is no draft {name!r:.100}")
        if version and not version.stored:
            raise Conflict(f"{name} was {'purged' if version.state == 'purged' else 'pruned'}; its weights are gone")

    def previous(self, name: str) -> str:
        """The nearest ancestor that may serve."""
        version = self.find(name)
        while version := version and self.find(version.parent):
            if version.state == "promoted" and version.stored:
                return version.version
        return BASE_VERSION

    def reserve_name(self) -> str:
        self.last_number += 1
        return f"v{self.last_number}"

    def promote(self, version: Version) -> None:
        if self.pinned:
            raise Conflict(f"{self.pinned} is pinned")
        if self.find(version.version):
            raise Conflict(f"{version.version} has had its turn")
        if self.head != version.parent:
            raise Conflict(f"it was trained from {version.parent}, but {self.head} has become active since")
        if any(self.purges.get(tenant, 0) >= version.data_until for tenant in version.tenants):
            raise Conflict("a tenant that it was trained on has been purged since")
        self.versions.append(version)
        self.head = version.version
        self._prune()

    def roll_back(self, reason: str, expected: str | None = None) -> None:
        if self.pinned:
            raise Conflict(f"{self.pinned} is pinned; unpin it first")
        if expected not in (None, self.head):
            raise Conflict(f"{self.head} is active, not {expected!r:.100}")
        if (version := self.find(self.head)) is None:
            raise Conflict("the base draft is active; there is nothing to roll back")
        version.state, version.reason = "rolled_back", reason
        self.head = self.previous(self.head)

    def pin(self, name: str) -> None:
        self.require_stored(name)
        self.pinned = name

    def unpin(self) -> None:
        self.pinned = None

    def purge(self, tenant: str, now: float) -> list[str]:
        """Returns the versions that this retires. Erasure beats even a pin."""
        self.purges[tenant] = now
        retired = [version for version in self.versions if tenant in version.tenants and version.state != "purged"]
        for version in retired:
            version.state, version.reason, version.stored = "purged", f"trained on requests of {tenant}", False
        names = [version.version for version in retired]
        if self.pinned in names:
            self.pinned = None
        if self.head in names:
            self.head = self.previous(self.head)
        return names

    def _prune(self) -> None:
        newest = [version.version for version in self.versions if version.stored][-_KEPT_CHECKPOINTS:]
        kept = {*newest, self.head, self.previous(self.head), self.pinned}
        for version in self.versions:
            version.stored &= version.version in kept
        old, recent = self.versions[:-_KEPT_HISTORY], self.versions[-_KEPT_HISTORY:]
        self.versions = [version for version in old if version.stored] + recent
