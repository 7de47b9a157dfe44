"""Drafts with a small model that shares the target's tokenizer, one pass for each level of the trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.batch import Segment
from outrider.cache.blocks import BlockManager, BlockTable
from outrider.drafters.base import DraftJob
from outrider.executor import Executor
from outrider.sampling import Logits
from outrider.tree import ROOT, TokenTree
from outrider.verify import add_children

_MAX_CATCH_UP = 1024  # tokens a step, over all requests
_ORDINARY_LAG = 8  # what one accepted run leaves the draft to compute


@dataclass
class _Draft:
    """One request's state. The cache holds its computed tokens, followed by the `cached` guesses."""

    job: DraftJob
    table: BlockTable
    tree: TokenTree = field(default_factory=TokenTree)
    cached: TokenTree = field(default_factory=TokenTree)
    cached_index: dict[int, int] = field(default_factory=dict)  # a node of `tree` to its place in `cached`


class ModelDrafter:
    def __init__(
        self, executor: Executor, num_blocks: int, max_positions: int, vocab_size: int, target_vocab_size: int
    ) -> None:
        self._executor = executor
        self._blocks = BlockManager(num_blocks)
        self._max_positions = max_positions
        self._vocab_size = vocab_size
        self._target_vocab_size = target_vocab_size
        self._drafts: dict[str, _Draft] = {}
        self._submitted: list[_Draft] = []

    def submit(self, jobs: Sequence[DraftJob], first_token_pending: bool) -> None:
        drafts = [draft for job in jobs if (draft := self._resume(job))]
        self._submitted = self._catch_up(drafts, 0 if first_token_pending else _MAX_CATCH_UP)

    def collect(self) -> dict[str, TokenTree]:
        drafts, self._submitted = self._submitted, []
        frontier = [(draft, list(range(len(draft.tree)))) for draft in drafts]
        depth = 1
        while frontier := [(draft, nodes) for draft, nodes in frontier if self._can_expand(draft, nodes, depth)]:
            frontier = self._expand(frontier, depth)
            depth += 1
        return {draft.job.request_id: draft.tree for draft in drafts}

    def release(self, request_id: str) -> None:
        if draft := self._drafts.pop(request_id, None):
            self._blocks.release(draft.table)

    def stats(self) -> dict[str, int]:
        return {"free_blocks": self._blocks.num_free, "total_blocks": self._blocks.num_blocks}

    def _resume(self, job: DraftJob) -> _Draft | None:
        """Keeps the cached guesses that came true. None where the request outgrows the draft's context or cache."""
        if before := self._drafts.get(job.request_id):
            table = before.table
            path = before.cached.follow(job.tokens[table.num_computed : -1])
            self._executor.keep_path(table.blocks, table.num_computed, path)
            self._blocks.commit(table, job.tokens, table.num_computed + len(path))
        else:
            table = BlockTable(job.scope)
            self._blocks.reuse_prefix(table, job.tokens)
        draft = self._drafts[job.request_id] = _Draft(job, table)
        if len(job.tokens) > self._max_positions or not self._blocks.reserve(table, len(job.tokens)):
            self.release(job.request_id)
            return None
        return draft

    def _catch_up(self, drafts: list[_Draft], budget: int) -> list[_Draft]:
        """Computes the tokens that the draft has not seen, and the first level of the trees that this completes."""
        passes: list[tuple[_Draft, Segment]] = []
        for draft in drafts:
            start, end = draft.table.num_computed, len(draft.job.tokens)
            if end - start > _ORDINARY_LAG:
                end = min(end, start + budget)
                budget -= end - start
            if end > start:
                tokens = self._embeddable(draft.job.tokens[start:end])
                passes.append((draft, Segment(tokens, start, draft.table.blocks, int(end == len(draft.job.tokens)))))
        if not passes:
            return []
        for (draft, segment), logits in zip(passes, self._executor.execute([s for _, s in passes]), strict=True):
            self._blocks.commit(draft.table, draft.job.tokens, segment.end_slot)
            if segment.num_logits:
                self._add_children(draft, ROOT, 0, logits[0])
        return [draft for draft, segment in passes if segment.num_logits]

    def _can_expand(self, draft: _Draft, nodes: list[int], depth: int) -> bool:
        length = len(draft.job.tokens)
        return (
            bool(nodes)
            and depth < len(draft.job.shape)
            and length + depth <= self._max_positions
            and self._blocks.reserve(draft.table, length + len(draft.cached) + len(nodes))
        )

    def _expand(self, frontier: list[tuple[_Draft, list[int]]], depth: int) -> list[tuple[_Draft, list[int]]]:
        """Runs the given nodes through the model, and returns their children."""
        segments = []
        for draft, nodes in frontier:
            first_slot = draft.table.num_computed + len(draft.cached)
            for node in nodes:
                parent = draft.cached_index.get(draft.tree.parents[node], ROOT)
                draft.cached_index[node] = draft.cached.add(draft.tree.tokens[node], parent, 0)
            tokens = draft.cached.tokens[-len(nodes) :]
            segments.append(Segment(tokens, first_slot, draft.table.blocks, len(nodes), draft.cached.parents))
        children = []
        for (draft, nodes), logits in zip(frontier, self._executor.execute(segments), strict=True):
            first_child = len(draft.tree)
            for node, row in zip(nodes, logits, strict=True):
                self._add_children(draft, node, depth, row)
            children.append((draft, list(range(first_child, len(draft.tree)))))
        return children

    def _add_children(self, draft: _Draft, node: int, depth: int, logits: Logits) -> None:
        job = draft.job
        logits = logits[: self._target_vocab_size]
        add_children(draft.tree, node, job.shape[depth], logits, job.tokens, job.sampler, job.verifier)

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        # The target may emit a padding row that the draft lacks. Any stand-in will do: it only affects guesses.
        return [token if token < self._vocab_size else 0 for token in tokens]
