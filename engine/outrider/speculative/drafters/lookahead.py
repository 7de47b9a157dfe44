"""Lookahead decoding: the target refines far-ahead tokens in the spare capacity of its forward pass, yielding n-grams.

The Jacobi window has columns of three tokens. The first tokens of all columns form a chain from the root, and the other
two hang from the first. The target's token after a column completes a 4-gram, and the column moves up by one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from outrider.speculative.drafters.base import DraftContext, DraftJob, DraftOutput, UsesSpareTokens
from outrider.speculative.drafters.spec import DrafterSpec, without_weights
from outrider.tree import ROOT, TokenTree

_HEIGHT, _MAX_COLUMNS = 3, 5
_FIXED_COLUMNS, _MAX_FIXED_TOKENS = 3, 128  # a request with a fixed shape gets columns even in a full batch
_GRAMS_PER_TOKEN = 4
_CONFIDENCES = (0.3, 0.4, 0.5)  # by depth; the controller learns what they mean
# Spare batch tokens are cheap but not free, so using them takes credit, counted in steps. A periodic trial grants some,
# and each accepted draft token earns more.
_TRIAL_STEPS, _TRIAL_PERIOD = 32, 512
_STEPS_PER_HIT, _MAX_CREDIT = 25, 128


@dataclass(slots=True)
class _Window:
    columns: list[tuple[int, ...]]
    grams: dict[int, list[tuple[int, ...]]] = field(default_factory=dict)  # what followed each token, latest first
    num_known: int = 0  # how many tokens the request had when it was last drafted for


class LookaheadDrafter(UsesSpareTokens):
    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[str, _Window] = {}
        self._jobs: Sequence[DraftJob] = ()
        self._num_steps = self._credit = 0

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext) -> None:
        self._update_credit(jobs)
        self._jobs, self._output = jobs, DraftOutput()
        for job in jobs:
            if job.request_id not in self._windows:
                self._windows[job.request_id] = _Window(_start_columns(job.tokens))
            window = self._windows[job.request_id]
            window.num_known = len(job.tokens)
            if grams := window.grams.get(job.tokens[-1]):
                self._output.trees[job.request_id] = _merge(grams, job.shape)

    def spare_trees(self, num_spare: int) -> dict[str, TokenTree]:
        trees: dict[str, TokenTree] = {}
        adaptive = [job for job in self._jobs if job.is_adaptive]
        if adaptive and self._credit:
            self._hang_columns(adaptive, trees, num_spare // _HEIGHT, max(1, num_spare // _HEIGHT // len(adaptive)))
        fixed = [job for job in self._jobs if not job.is_adaptive]
        self._hang_columns(fixed, trees, _MAX_FIXED_TOKENS // _HEIGHT, _FIXED_COLUMNS)
        return trees

    def read_predictions(self, predictions: Mapping[str, Sequence[int | None]]) -> None:
        for request_id in predictions.keys() & self._windows.keys():
            window = self._windows[request_id]
            for index, token in enumerate(predictions[request_id][_HEIGHT - 1 :: _HEIGHT]):
                if token is not None:
                    first, *rest = window.columns[index]
                    gram = window.columns[index] = (*rest, token)
                    earlier = [other for other in window.grams.get(first, ()) if other != gram]
                    window.grams[first] = [gram, *earlier][:_GRAMS_PER_TOKEN]

    def release(self, request_id: str) -> None:
        self._windows.pop(request_id, None)
        self._jobs = [job for job in self._jobs if job.request_id != request_id]
        super().release(request_id)

    def _hang_columns(self, jobs: Sequence[DraftJob], trees: dict[str, TokenTree], room: int, share: int) -> None:
        """Adds at most `room` columns to the trees in all, and at most `share` to each."""
        for job in jobs:
            # No token may lie beyond the positions that the reply can reach.
            count = max(0, min(share, room, _MAX_COLUMNS, job.num_tokens_left - _HEIGHT))
            room -= count
            first = ROOT
            for column in self._windows[job.request_id].columns[:count]:
                tree = trees.setdefault(job.request_id, TokenTree())
                node = first = tree.add(column[0], first, 0.0)
                for token in column[1:]:
                    node = tree.add(token, node, 0.0)

    def _update_credit(self, jobs: Sequence[DraftJob]) -> None:
        hits = sum(
            len(tree.follow(job.tokens[self._windows[job.request_id].num_known :]))
            for job in jobs
            if (tree := self._output.trees.get(job.request_id))
        )
        least = 0 if self._num_steps % _TRIAL_PERIOD else _TRIAL_STEPS
        self._credit = min(_MAX_CREDIT, max(least, self._credit - 1 + hits * _STEPS_PER_HIT))
        self._num_steps += 1


def _start_columns(tokens: Sequence[int]) -> list[tuple[int, ...]]:
    """Takes the columns from the end of the context, whose words are likelier to come again than others."""
    starts = range(len(tokens) - _HEIGHT, len(tokens) - _HEIGHT * (_MAX_COLUMNS + 1), -_HEIGHT)
    return [tuple(tokens[(start + level) % len(tokens)] for level in range(_HEIGHT)) for start in starts]


def _merge(grams: list[tuple[int, ...]], shape: tuple[int, ...]) -> TokenTree:
    tree = TokenTree()
    for age, gram in enumerate(grams):
        node = ROOT
        for token, width, confidence in zip(gram, shape, _CONFIDENCES, strict=False):
            children = {tree.tokens[child]: child for child in tree.children(node)}
            if token not in children and len(children) == width:
                break
            node = children[token] if token in children else tree.add(token, node, confidence / (1 + age))
    return tree


DRAFTERS = (DrafterSpec(name="lookahead", order=30, plan=without_weights(LookaheadDrafter)),)
