"""One request's draft tokens from all drafters, merged into one tree of candidates for verification."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from outrider.speculative.goodput.acceptance import Acceptance
from outrider.tree import ROOT, TokenTree

# A model can only go deeper through a node. So children that no model proposed close it only if they are nearly sure.
_CLOSING_POWER = 20


class _Dispute(NamedTuple):
    """A drafter that runs no model gave a draft token a higher probability than a model then did."""

    drafter: str
    probability: float  # its own
    modelled: float
    excess: float


class CandidateTree:
    """A node's path probability is the chance that it is accepted: the product of the probabilities from the root."""

    def __init__(self, context: int, horizon: float, acceptance: dict[str, Acceptance]) -> None:
        self.context = context  # the request's length, in tokens
        self.horizon = horizon  # tokens that the request is still expected to generate
        self.acceptance = acceptance  # by drafter
        self.assigned_drafter: str | None = None  # of the drafters that cost time, the only one to be asked
        self.probed_drafters: set[str] = set()  # run only to be measured: their draft tokens are not verified
        self.path_probabilities: list[float] = []  # by node
        self._probabilities: list[float] = []  # by node, given that its parent is accepted
        self._edges: dict[tuple[int, int], int] = {}  # (parent, token) to node, in the nodes' order
        self._covered: dict[int, float] = {}  # by node: the sum of its children's probabilities
        self._modelled: set[int] = set()  # the nodes to which a model has given children
        self._unchecked: dict[int, dict[int, str]] = {}  # by parent and token: the drafter, until a model judges it
        self._disputes: dict[tuple[int, int], _Dispute] = {}  # by parent and node
        self._merged: dict[str, list[int | None]] = {}  # by drafter and its own node: the node here, or None if dropped

    def is_open_to(self, drafter: str) -> bool:
        return self.assigned_drafter in (None, drafter)

    def merge(self, drafter: str, tree: TokenTree, min_path_probability: float, *, is_modelled: bool = True) -> None:
        """Merges the nodes that a drafter's tree has gained since the last call. `is_modelled` is false for lookups."""
        merged = self._merged.setdefault(drafter, [])
        start, path_probabilities, edges, covered = len(merged), self.path_probabilities, self._edges, self._covered
        if drafter in self.probed_drafters or start == len(tree.tokens):
            merged += [None] * (len(tree.tokens) - start)
            return
        probabilities = self.acceptance[drafter].probabilities(tree.confidences[start:])
        verdicts: dict[int, dict[int, float]] = {}  # by a parent with unchecked children, this model's for each token
        for token, own_parent, probability in zip(
            tree.tokens[start:], tree.parents[start:], probabilities, strict=True
        ):
            parent = ROOT if own_parent == ROOT else merged[own_parent]
            if parent is None:
                merged.append(None)
                continue
            path_probability = probability if parent == ROOT else probability * path_probabilities[parent]
            edge = (parent, token)
            if is_modelled:
                self._modelled.add(parent)
                if parent in self._unchecked:
                    verdicts.setdefault(parent, {})[token] = probability
            if edge in edges:
                merged.append(edges[edge])
                self._merge_duplicate(edge, probability)
            elif path_probability < min_path_probability:
                merged.append(None)
            else:
                if not is_modelled:
                    self._unchecked.setdefault(parent, {})[token] = drafter
                edges[edge] = len(path_probabilities)
                merged.append(len(path_probabilities))
                covered[parent] = covered.get(parent, 0) + probability
                self._probabilities.append(probability)
                path_probabilities.append(path_probability)
        for parent, verdict in verdicts.items():
            for token, proposer in self._unchecked.pop(parent).items():
                self._judge(parent, token, proposer, verdict)

    def settle_disputes(self, emitted: Sequence[int]) -> None:
        """Updates the trust in each drafter that was surer than a model, by whether its token was emitted."""
        reached: dict[int, int | None] = {}  # by parent, the child that came true
        node: int | None = ROOT
        for token in emitted:
            if node is None:
                break
            parent, node = node, self._edges.get((node, token))
            reached[parent] = node
        for (parent, disputed), (drafter, probability, modelled, excess) in self._disputes.items():
            if parent in reached:
                self.acceptance[drafter].observe_dispute(probability, excess, (reached[parent] == disputed) - modelled)

    @property
    def open_probability(self) -> float:
        """The chance that no child of the root is right yet, which is the most that a new one can gain."""
        return self._openness(ROOT)

    def open_probabilities(self, drafter: str, nodes: Iterable[int]) -> list[tuple[int, float]]:
        """Returns each of a drafter's nodes with the chance that it is accepted and none of its children so far is."""
        merged, path_probabilities = self._merged[drafter], self.path_probabilities
        return [
            (node, path_probabilities[own] * self._openness(own)) for node in nodes if (own := merged[node]) is not None
        ]

    def subtree(self, nodes: list[int]) -> TokenTree:
        """`nodes` must list a parent before its children, as they do when ranked by path probability."""
        edges, places = list(self._edges), dict(zip((ROOT, *nodes), range(ROOT, len(nodes)), strict=True))
        return TokenTree(
            [edges[node][1] for node in nodes],
            [places[edges[node][0]] for node in nodes],
            [self._probabilities[node] for node in nodes],
        )

    def _openness(self, node: int) -> float:
        covered = self._covered.get(node, 0.0)
        return 1 - (covered if node in self._modelled else min(covered, 1.0) ** _CLOSING_POWER)

    def _merge_duplicate(self, edge: tuple[int, int], probability: float) -> None:
        """Where two drafters propose the same token, the higher probability counts."""
        node = self._edges[edge]
        if probability > self._probabilities[node]:
            self._revalue(edge[0], node, probability)

    def _judge(self, parent: int, token: int, drafter: str, verdict: dict[int, float]) -> None:
        """Discounts a lookup's probability beyond the model's, by how often such claims have proved right."""
        node = self._edges[parent, token]
        own, modelled = self._probabilities[node], verdict.get(token, 0.0)
        if token in verdict:
            excess = own - modelled
        else:  # its chance, given that not both are right
            rival = min(sum(verdict.values()), 1.0)
            excess = own * (1 - rival) / (1 - own * rival)
        if excess > 0 or not modelled:
            self._disputes[parent, node] = _Dispute(drafter, own, modelled, excess)
            self._revalue(parent, node, modelled + excess * self.acceptance[drafter].trust(own))

    def _revalue(self, parent: int, first: int, probability: float) -> None:
        self._covered[parent] += probability - self._probabilities[first]
        self._probabilities[first] = probability
        for node, (above, _) in enumerate(list(self._edges)[first:], first):
            reaches_parent = 1.0 if above == ROOT else self.path_probabilities[above]
            self.path_probabilities[node] = self._probabilities[node] * reaches_parent
