"""Pre-drafting: drafts for the next step while the target verifies this one (PEARL, with Saguaro's several outcomes).

The pending tree is the one being verified. A step's outcome is the tokens that it emits: a path through the pending
tree, then one token that is not in it. A continuation is the tree to offer in the next step, after one outcome.
"""

from collections.abc import Callable, Iterable, Mapping
from heapq import nlargest
from typing import TypeAlias

from outrider.speculative.goodput.budget import ExpectedPass
from outrider.tree import ROOT, TokenTree

Continuations: TypeAlias = dict[tuple[int, ...], TokenTree]  # by outcome

_MIN_CHANCE = 0.001
_MAX_EXPANDED = 512  # nodes of one request, which bounds its share of the cache


class _OutcomeTracker:
    """Follows one request's tree as it grows, and splits it into a continuation for each outcome."""

    def __init__(self, pending: TokenTree, min_path_probability: float) -> None:
        self._pending = pending
        self._pending_edges = {
            edge: node for node, edge in enumerate(zip(pending.parents, pending.tokens, strict=True))
        }
        self._min_path_probability = min_path_probability
        self._as_pending = {ROOT: ROOT}  # by node of the growing tree: the same node in the pending tree
        self._matched: set[int] = set()
        self._chances = {ROOT: 1.0}  # that a node is emitted; nodes that are too unlikely are left out
        # By node: its continuation, its node in that, and its path probability from that one's root.
        self._places: dict[int, tuple[TokenTree, int, float]] = {}
        self._num_seen = self._num_expanded = 0
        self.continuations: Continuations = {}

    def merge(self, tree: TokenTree) -> None:
        for node in range(self._num_seen, len(tree)):
            parent, token, confidence = tree.parents[node], tree.tokens[node], tree.confidences[node]
            if parent in self._places:
                continuation, own_parent, path_probability = self._places[parent]
                if path_probability * confidence >= self._min_path_probability:
                    own = continuation.add(token, own_parent, confidence)
                    self._places[node] = continuation, own, path_probability * confidence
                    self._chances[node] = self._chances[parent] * confidence
            elif parent in self._as_pending:
                pending_node = self._pending_edges.get((self._as_pending[parent], token))
                if pending_node is None:
                    continuation = self.continuations.setdefault(tuple(tree.tokens_to(node)), TokenTree())
                    self._places[node] = continuation, ROOT, 1.0
                    self._chances[node] = self._chances[parent] * confidence
                elif pending_node not in self._matched:  # the draft may repeat a token that came from another drafter
                    self._matched.add(pending_node)
                    self._as_pending[node] = pending_node
                    self._chances[node] = self._chances[parent] * self._pending.confidences[pending_node]
        self._num_seen = len(tree)

    def choose(self, leaves: Iterable[int], count: int) -> list[int]:
        """Returns the leaves to expand: all pending ones, as the step may end after any, and the likeliest others."""
        known = [node for node in leaves if node in self._chances]
        others = [node for node in known if node in self._places and self._chances[node] > _MIN_CHANCE]
        best = nlargest(min(count, _MAX_EXPANDED - self._num_expanded), others, key=self._chances.__getitem__)
        self._num_expanded += len(best)
        return [node for node in known if node in self._as_pending] + best


class PreDrafter:
    """An ExpansionPolicy that grows trees for as long as the target's forward pass lasts, since that time is free."""

    def __init__(self, expected_pass: ExpectedPass, max_tokens: int, has_time: Callable[[], bool]) -> None:
        self._expected_pass = expected_pass
        self._max_tokens = max_tokens
        self._has_time = has_time
        self._trackers: dict[str, _OutcomeTracker] = {}

    def __call__(
        self, trees: Mapping[str, TokenTree], leaves: Mapping[str, Iterable[int]], num_other_tokens: int
    ) -> Mapping[str, list[int]]:
        if not self._has_time():
            return {}
        count = max(2, self._max_tokens // len(trees))
        return {key: self._update(key, tree).choose(leaves[key], count) for key, tree in trees.items()}

    def continuations(self, trees: Mapping[str, TokenTree]) -> dict[str, Continuations]:
        return {
            key: {
                outcome: continuation
                for outcome, continuation in self._update(key, tree).continuations.items()
                if continuation
            }
            for key, tree in trees.items()
        }

    def _update(self, request_id: str, tree: TokenTree) -> _OutcomeTracker:
        if request_id not in self._trackers:
            pending = self._expected_pass.trees.get(request_id, TokenTree())
            self._trackers[request_id] = _OutcomeTracker(pending, self._expected_pass.min_path_probability)
        self._trackers[request_id].merge(tree)
        return self._trackers[request_id]
