"""Drafting for the next step while the target verifies this one (PEARL, with Saguaro's several outcomes).

A step's outcome is the tokens that it emits: a path through the pending tree, then one token that is not in it.
"""

from collections.abc import Callable, Iterable, Mapping
from heapq import nlargest
from typing import TypeAlias

from outrider.speculative.goodput.budget import Forecast
from outrider.tree import ROOT, TokenTree

Continuations: TypeAlias = dict[tuple[int, ...], TokenTree]  # by outcome

_MIN_CHANCE = 0.001
_MAX_EXPANDED = 512  # nodes of one request, which bounds its share of the cache


class _Outlook:
    """Follows one request's tree as it grows."""

    def __init__(self, pending: TokenTree, min_worth: float) -> None:
        self._pending = pending
        self._pending_edges = {
            edge: node for node, edge in enumerate(zip(pending.parents, pending.tokens, strict=True))
        }
        self._min_worth = min_worth
        self._as_pending = {ROOT: ROOT}
        self._matched: set[int] = set()
        self._chances = {ROOT: 1.0}  # that a node comes true; those not worth keeping are left out
        self._places: dict[int, tuple[TokenTree, int, float]] = {}  # a continuation, the node there, and its worth
        self._num_seen = self._num_expanded = 0
        self.continuations: Continuations = {}

    def merge(self, tree: TokenTree) -> None:
        for node in range(self._num_seen, len(tree)):
            parent, token, confidence = tree.parents[node], tree.tokens[node], tree.confidences[node]
            if parent in self._places:
                continuation, own_parent, worth = self._places[parent]
                if worth * confidence >= self._min_worth:
                    own = continuation.add(token, own_parent, confidence)
                    self._places[node] = continuation, own, worth * confidence
                    self._chances[node] = self._chances[parent] * confidence
            elif parent in self._as_pending:
                twin = self._pending_edges.get((self._as_pending[parent], token))
                if twin is None:
                    continuation = self.continuations.setdefault(tuple(tree.tokens_to(node)), TokenTree())
                    self._places[node] = continuation, ROOT, 1.0
                    self._chances[node] = self._chances[parent] * confidence
                elif twin not in self._matched:  # the draft may repeat a guess that came from another drafter
                    self._matched.add(twin)
                    self._as_pending[node] = twin
                    self._chances[node] = self._chances[parent] * self._pending.confidences[twin]
        self._num_seen = len(tree)

    def choose(self, leaves: Iterable[int], count: int) -> list[int]:
        """Every pending node, since the step can end after any of them, and the likeliest of the others."""
        known = [node for node in leaves if node in self._chances]
        others = [node for node in known if node in self._places and self._chances[node] > _MIN_CHANCE]
        best = nlargest(min(count, _MAX_EXPANDED - self._num_expanded), others, key=self._chances.__getitem__)
        self._num_expanded += len(best)
        return [node for node in known if node in self._as_pending] + best


class PreDrafter:
    """A pacer that spends a fixed time, where the controller's would spend what pays."""

    def __init__(self, forecast: Forecast, max_rows: int, has_time: Callable[[], bool]) -> None:
        self._forecast = forecast
        self._max_rows = max_rows
        self._has_time = has_time
        self._outlooks: dict[str, _Outlook] = {}

    def __call__(
        self, trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], other_rows: int
    ) -> Mapping[str, list[int]]:
        if not self._has_time():
            return {}
        count = max(2, self._max_rows // len(trees))
        return {key: self._absorb(key, tree).choose(leaves[key], count) for key, tree in trees.items()}

    def continuations(self, trees: Mapping[str, TokenTree]) -> dict[str, Continuations]:
        return {
            key: {outcome: guesses for outcome, guesses in self._absorb(key, tree).continuations.items() if guesses}
            for key, tree in trees.items()
        }

    def _absorb(self, request_id: str, tree: TokenTree) -> _Outlook:
        if request_id not in self._outlooks:
            pending = self._forecast.trees.get(request_id, TokenTree())
            self._outlooks[request_id] = _Outlook(pending, self._forecast.min_worth)
        self._outlooks[request_id].merge(tree)
        return self._outlooks[request_id]
