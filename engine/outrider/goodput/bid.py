"""One request's guesses from all drafters, merged into one tree and valued."""

from outrider.goodput.acceptance import Acceptance
from outrider.tree import ROOT, TokenTree

_DROPPED = -2


class Bid:
    """A node's worth is the chance that it is accepted: the product of the probabilities on its path."""

    def __init__(self, request_id: str, context: int, horizon: float, acceptance: dict[str, Acceptance]) -> None:
        self.request_id = request_id
        self.context = context
        self.horizon = horizon  # tokens that the request is still expected to generate
        self.acceptance = acceptance
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.worths: list[float] = []
        self._probabilities: list[float] = []
        self._node_by_edge: dict[tuple[int, int], int] = {}
        self._covered: dict[int, float] = {}  # the probability that a node's children hold between them
        self._merged_nodes: dict[str, list[int]] = {}  # for each drafter, where each of its nodes went

    def absorb(self, drafter: str, tree: TokenTree, min_worth: float) -> None:
        """Merges the nodes that a drafter's tree has gained since the last call."""
        merged = self._merged_nodes.setdefault(drafter, [])
        estimate, worths = self.acceptance[drafter].probability, self.worths
        for node in range(len(merged), len(tree.tokens)):
            parent = ROOT if tree.parents[node] == ROOT else merged[tree.parents[node]]
            if parent == _DROPPED:
                merged.append(_DROPPED)
                continue
            probability = estimate(tree.confidences[node])
            worth = probability if parent == ROOT else probability * worths[parent]
            edge = (parent, tree.tokens[node])
            if edge in self._node_by_edge:
                merged.append(self._node_by_edge[edge])
                self._second(merged[-1], probability)
            elif worth < min_worth:
                merged.append(_DROPPED)
            else:
                merged.append(len(worths))
                self._node_by_edge[edge] = len(worths)
                self._covered[parent] = self._covered.get(parent, 0) + probability
                self.tokens.append(edge[1])
                self.parents.append(parent)
                self._probabilities.append(probability)
                worths.append(worth)

    def open_worth(self, drafter: str, node: int) -> float:
        """The chance that a drafter's node is accepted and that no guess so far follows it: what a child can gain."""
        merged = ROOT if node == ROOT else self._merged_nodes[drafter][node]
        if merged == _DROPPED:
            return 0.0
        return (1.0 if merged == ROOT else self.worths[merged]) * (1 - self._covered.get(merged, 0))

    def subtree(self, nodes: list[int]) -> TokenTree:
        """`nodes` must list a parent before its children, as they do when ranked by worth."""
        index = {node: place for place, node in enumerate(nodes)}
        return TokenTree(
            [self.tokens[node] for node in nodes],
            [index.get(self.parents[node], ROOT) for node in nodes],
            [self._probabilities[node] for node in nodes],
        )

    def _second(self, node: int, probability: float) -> None:
        """Where two drafters agree, the surer one counts."""
        if probability <= self._probabilities[node]:
            return
        self._covered[self.parents[node]] += probability - self._probabilities[node]
        self._probabilities[node] = probability
        for later in range(node, len(self.worths)):
            parent = self.parents[later]
            self.worths[later] = self._probabilities[later] * (1.0 if parent == ROOT else self.worths[parent])
