"""Running totals of the tokens that the engine has prefilled, drafted and emitted."""

from collections import Counter
from typing import Any

from outrider.tree import TokenTree

_MAX_POSITIONS = 16


class EngineStats:
    def __init__(self) -> None:
        self._totals = Counter(dict.fromkeys(("prompt_tokens", "completion_tokens", "steps", "drafted", "accepted"), 0))
        # Steps that verified any draft token: by the depth of the tree, and by the number of tokens accepted.
        self._depths: Counter[int] = Counter()
        self._runs: Counter[int] = Counter()

    def add_prompt(self, num_tokens: int) -> None:
        self._totals["prompt_tokens"] += num_tokens

    def add_step(self, tree: TokenTree, num_emitted: int) -> None:
        """Counts one request's part in a step."""
        self._totals["steps"] += 1
        self._totals["completion_tokens"] += num_emitted
        if tree:
            self._totals["drafted"] += len(tree)
            self._totals["accepted"] += num_emitted - 1
            self._depths[tree.depth()] += 1
            self._runs[num_emitted - 1] += 1

    def describe(self) -> dict[str, Any]:
        return {
            **self._totals,
            "drafts": self._depths.total(),
            "drafted_by_position": _reaching(self._depths),
            "accepted_by_position": _reaching(self._runs),
        }


def _reaching(lengths: Counter[int]) -> list[int]:
    """Returns, for each position, how many steps got beyond it."""
    return [sum(count for length, count in lengths.items() if length > position) for position in range(_MAX_POSITIONS)]
