"""The record that every drafter returns: a tree of draft tokens that may continue one request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Probs: TypeAlias = NDArray[np.float64]  # [vocab_size]
ROOT = -1  # the request's last committed token, as a parent index


@dataclass(slots=True)
class TokenTree:
    """Nodes in an order in which a parent precedes its children, so any prefix is a tree. A chain is a tree."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    # The drafter's own estimate that a node is accepted, given that its parent is.
    confidences: list[float] = field(default_factory=list)
    # What each node's children were drawn from, in the order they are listed. Only the rejection rule asks for it.
    draft_probs: dict[int, Probs] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, confidence: float) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.confidences.append(confidence)
        return len(self.tokens) - 1

    def children(self, node: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == node]

    def tokens_to(self, node: int) -> list[int]:
        """Returns the draft tokens on the path from the root to this node, its own included."""
        tokens = []
        while node != ROOT:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """Returns the nodes that spell the longest prefix of `tokens`."""
        path: list[int] = []
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if len(path) == len(tokens):
                break
            if token == tokens[len(path)] and parent == (path[-1] if path else ROOT):
                path.append(node)
        return path
