"""What every drafter is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from outrider.sampling import Sampler
from outrider.speculation import Verifier
from outrider.tree import TokenTree


@dataclass(frozen=True, slots=True)
class DraftJob:
    """All that a drafter needs for one request: whatever else it keeps, it can rebuild from this."""

    request_id: str
    tokens: Sequence[int]
    scope: bytes
    sampler: Sampler
    verifier: Verifier
    shape: tuple[int, ...]  # the most children that a node may have, at each depth


class Drafter(Protocol):
    def submit(self, jobs: Sequence[DraftJob], first_token_pending: bool) -> None:
        """Starts a step's drafting. While some request waits for its first token, slow catching up is put off."""

    def collect(self) -> dict[str, TokenTree]:
        """The submitted jobs' trees, by request id. A request may be left out."""

    def release(self, request_id: str) -> None:
        """Forgets a request, which it may never have seen."""

    def stats(self) -> dict[str, int]: ...
