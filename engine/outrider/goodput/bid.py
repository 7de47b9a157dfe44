"""One request's guesses from all drafters, merged into one tree and valued."""

from collections.abc import Iterable

from outrider.goodput.acceptance import Acceptance
from outrider.tree import ROOT, TokenTree


class Bid:
    """A node's worth is the chance that it is accepted: the product of the probabilities on its path."""

    def __init__(self, context: int, horizon: float, acceptance: dict[str, Acceptance]) -> None:
        self.context = context
        self.horizon = horizon  # tokens that the request is still expected to generate
        self.acceptance = acceptance
        self.favourite: str | None = None  # of the drafters that cost time, the only one to be asked
        self.worths: list[float] = []
        self._probabilities: list[float] = []
        self._edges: dict[tuple[int, int], int] = {}  # (parent, token) to node, in the nodes' order
        self._covered: dict[int, float] = {}  # the probability that a node's children hold between them
        self._merged: dict[str, list[int | None]] = {}  # for each drafter, where each of its nodes went, if anywhere

    def is_open_to(self, drafter: str) -> bool:
        return self.favourite in (None, drafter)

    def absorb(self, drafter: str, tree: TokenTree, min_worth: float) -> None:
        """Merges the nodes that a drafter's tree has gained since the last call."""
        merged = self._merged.setdefault(drafter, [])
        start, worths, edges, covered = len(merged), self.worths, self._edges, self._covered
        if start == len(tree.tokens):
            return
        probabilities = self.acceptance[drafter].probabilities(tree.confidences[start:])
        for token, own_parent, probability in zip(
            tree.tokens[start:], tree.parents[start:], probabilities, strict=True
        ):
            parent = ROOT if own_parent == ROOT else merged[own_parent]
            if parent is None:
                merged.append(None)
                continue
            worth = probability if parent == ROOT else probability * worths[parent]
            edge = (parent, token)
            if edge in edges:
                merged.append(edges[edge])
                self._second(edge, probability)
            elif worth < min_worth:
                merged.append(None)
            else:
                edges[edge] = len(worths)
                merged.append(len(worths))
                covered[parent] = covered.get(parent, 0) + probability
                self._probabilities.append(probability)
                worths.append(worth)

    @property
    def open_worth(self) -> float:
        """The chance that no guess so far has the next token: what a new first guess can gain."""
        return 1 - self._covered.get(ROOT, 0)

    def open_worths(self, drafter: str, nodes: Iterable[int]) -> list[tuple[int, float]]:
        """The same for a child of each of a drafter's nodes, which must be accepted first."""
        merged, worths, covered = self._merged[drafter], self.worths, self._covered
        return [(node, worths[own] * (1 - covered.get(own, 0))) for node in nodes if (own := merged[node]) is not None]

    def subtree(self, nodes: list[int]) -> TokenTree:
        """`nodes` must list a parent before its children, as they do when ranked by worth."""
        edges, places = list(self._edges), dict(zip((ROOT, *nodes), range(ROOT, len(nodes)), strict=True))
        return TokenTree(
            [edges[node][1] for node in nodes],
            [places[edges[node][0]] for node in nodes],
            [self._probabilities[node] for node in nodes],
        )

    def _second(self, edge: tuple[int, int], probability: float) -> None:
        """Where two drafters agree, the surer one counts."""
        first = self._edges[edge]
        if probability > self._probabilities[first]:
            self._covered[edge[0]] += probability - self._probabilities[first]
            self._probabilities[first] = probability
            for node, (parent, _) in enumerate(list(self._edges)[first:], first):
                self.worths[node] = self._probabilities[node] * (1.0 if parent == ROOT else self.worths[parent])
