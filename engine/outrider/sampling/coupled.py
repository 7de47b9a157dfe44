"""The coupled rule: the target draws its own token, and follows the draft token that matches.

The draft tokens only decide how far one forward pass gets, never what is drawn. So the rule is exact for any tree,
however it was chosen or pruned, and the text is that of plain decoding with the same seed.
"""

from collections.abc import Callable

from outrider.tree import ROOT, TokenTree


def verify_coupled(tree: TokenTree, draw: Callable[[int], int]) -> tuple[list[int], int]:
    """Returns the accepted nodes and the token after them. `draw(node)` is the target's token after a node."""
    path: list[int] = []
    node = ROOT
    while True:
        token = draw(node)
        match = next((child for child in tree.children(node) if tree.tokens[child] == token), None)
        if match is None:
            return path, token
        path.append(node := match)
