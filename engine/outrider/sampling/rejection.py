"""The rejection rule, for one candidate a node or several (MCSD), drawn with or without replacement.

It is exact only if a node's children are listed in the order `draw_children` gave them, and if whether a child is
verified does not depend on which token was drawn for it.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from outrider.tree import ROOT, Probs, TokenTree

# Drafting and verifying must not share random numbers.
DRAFT_PURPOSE, VERIFY_PURPOSE = 0, 1


class Chance(Protocol):
    def choose(self, weights: Probs) -> int:
        """Returns an index, with a probability in proportion to its weight."""


class SeededChance:
    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator

    def choose(self, weights: Probs) -> int:
        return int(self._generator.choice(len(weights), p=weights / weights.sum()))


def draw_children(draft_probs: Probs, count: int, with_replacement: bool, chance: Chance) -> list[int]:
    weights = draft_probs.copy()
    tokens: list[int] = []
    while len(tokens) < count and weights.any():
        tokens.append(chance.choose(weights))
        if not with_replacement:
            weights[tokens[-1]] = 0
    return tokens


def verify_rejection(
    tree: TokenTree, target_probs_after: Callable[[int], Probs], with_replacement: bool, chance: Chance
) -> tuple[list[int], int]:
    """Returns the accepted nodes and the token after them."""
    path: list[int] = []
    node = ROOT
    while True:
        accepted, residual = _try_children(tree, node, target_probs_after(node), with_replacement, chance)
        if accepted is None:
            return path, chance.choose(residual)
        path.append(node := accepted)


def _try_children(
    tree: TokenTree, node: int, target_probs: Probs, with_replacement: bool, chance: Chance
) -> tuple[int | None, Probs]:
    """Returns the first child to be accepted, if any, and the target's distribution given the rejections before it."""
    children = tree.children(node)
    if not children:
        return None, target_probs
    weights = np.pad(tree.draft_probs[node], (0, len(target_probs) - len(tree.draft_probs[node])))
    for child in children:
        token, draft_probs = tree.tokens[child], weights / weights.sum()
        residual = np.maximum(target_probs - draft_probs, 0)
        acceptance = min(1.0, target_probs[token] / draft_probs[token])
        # With no residual the two distributions are equal, and only rounding could reject.
        if not residual.any() or chance.choose(np.array([1 - acceptance, acceptance])):
            return child, target_probs
        target_probs = residual / residual.sum()
        if not with_replacement:
            weights[token] = 0
    return None, target_probs
