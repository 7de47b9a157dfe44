"""One request's guesses from all drafters, merged into one tree and valued."""

from collections.abc import Iterable

from outrider.goodput.acceptance import Acceptance
from outrider.tree import ROOT, TokenTree

# A model can only go deeper through a node. So children that no model proposed close it only if they are nearly sure.
_CLOSING_POWER = 6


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
        self._modelled: set[int] = set()  # the nodes to which a model has given children
        self._unchecked: dict[int, list[int]] = {}  # by parent, the children on which no model has had its say
        self._merged: dict[str, list[int | None]] = {}  # for each drafter, where each of its nodes went, if anywhere

    def is_open_to(self, drafter: str) -> bool:
        return self.favourite in (None, drafter)

    def absorb(self, drafter: str, tree: TokenTree, min_worth: float, *, is_modelled: bool = True) -> None:
        """Merges the nodes that a drafter's tree has gained since the last call."""
        merged = self._merged.setdefault(drafter, [])
        start, worths, edges, covered = len(merged), self.worths, self._edges, self._covered
        if start == len(tree.tokens):
            return
        probabilities = self.acceptance[drafter].probabilities(tree.confidences[start:])
        claimed: dict[int, float] = {}  # by parent, what this model gives its own guesses
        for token, own_parent, probability in zip(
            tree.tokens[start:], tree.parents[start:], probabilities, strict=True
        ):
            parent = ROOT if own_parent == ROOT else merged[own_parent]
            if parent is None:
                merged.append(None)
                continue
            worth = probability if parent == ROOT else probability * worths[parent]
            edge = (parent, token)
            if is_modelled:
                self._modelled.add(parent)
                if parent in self._unchecked:
                    claimed[parent] = claimed.get(parent, 0) + probability
            if edge in edges:
                merged.append(edges[edge])
                self._second(edge, probability)
            elif worth < min_worth:
                merged.append(None)
            else:
                if not is_modelled:
                    self._unchecked.setdefault(parent, []).append(len(worths))
                edges[edge] = len(worths)
                merged.append(len(worths))
                covered[parent] = covered.get(parent, 0) + probability
                self._probabilities.append(probability)
                worths.append(worth)
        for parent, share in claimed.items():
            for node in self._unchecked.pop(parent):
                if node not in merged[start:]:
                    self._contradict(parent, node, min(share, 1.0))

    @property
    def open_worth(self) -> float:
        """What a new first guess can gain, which is little where the guesses so far are sure of the next token."""
        return self._openness(ROOT)

    def open_worths(self, drafter: str, nodes: Iterable[int]) -> list[tuple[int, float]]:
        """The same for a child of each of a drafter's nodes, which must be accepted first."""
        merged, worths = self._merged[drafter], self.worths
        return [(node, worths[own] * self._openness(own)) for node in nodes if (own := merged[node]) is not None]

    def subtree(self, nodes: list[int]) -> TokenTree:
        """`nodes` must list a parent before its children, as they do when ranked by worth."""
        edges, places = list(self._edges), dict(zip((ROOT, *nodes), range(ROOT, len(nodes)), strict=True))
        return TokenTree(
            [edges[node][1] for node in nodes],
            [places[edges[node][0]] for node in nodes],
            [self._probabilities[node] for node in nodes],
        )

    def _openness(self, node: int) -> float:
        covered = self._covered.get(node, 0.0)
        return 1 - (covered if node in self._modelled else min(covered, 1.0) ** _CLOSING_POWER)

    def _second(self, edge: tuple[int, int], probability: float) -> None:
        """Where two drafters agree, the surer one counts."""
        node = self._edges[edge]
        if probability > self._probabilities[node]:
            self._revalue(edge[0], node, probability)

    def _contradict(self, parent: int, node: int, rival: float) -> None:
        """A model gives `rival` to other tokens. The node's chance is its own, given that not both are right."""
        own = self._probabilities[node]
        self._revalue(parent, node, own * (1 - rival) / (1 - own * rival))

    def _revalue(self, parent: int, first: int, probability: float) -> None:
        self._covered[parent] += probability - self._probabilities[first]
        self._probabilities[first] = probability
        for node, (above, _) in enumerate(list(self._edges)[first:], first):
            self.worths[node] = self._probabilities[node] * (1.0 if above == ROOT else self.worths[above])
