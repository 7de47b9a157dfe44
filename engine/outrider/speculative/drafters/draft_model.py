"""Drafts with a small model that shares the target's tokenizer, one pass for each level of the trees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from outrider.core.batch import SequenceInput
from outrider.core.block_manager import BlockManager, BlockTable
from outrider.runner.model_runner import ModelRunner
from outrider.sampling.sampler import Row, SampledRow, SamplingMetadata
from outrider.sampling.verify import add_children
from outrider.speculation import Verifier
from outrider.speculative.drafters.base import DraftJob, DraftOutput, Pacer
from outrider.speculative.drafters.context_window import window_start
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.tree import ROOT, TokenTree

_MAX_CATCH_UP = 1024  # tokens a step, which bounds how long a request that arrives meanwhile has to wait


@dataclass
class Cache:
    """One request's part of the draft's cache: its computed tokens, followed by the guesses that were expanded."""

    table: BlockTable
    start: int  # of the window, among the request's tokens
    tokens: Sequence[int]  # those in the window
    guesses: TokenTree = field(default_factory=TokenTree)


@dataclass
class TreeBuilder:
    """One request's tree, while it grows."""

    job: DraftJob
    cache: Cache
    tree: TokenTree = field(default_factory=TokenTree)
    leaves: dict[int, int] = field(default_factory=dict)  # the nodes that may still get children, and their depths
    cached_index: dict[int, int] = field(default_factory=dict)  # a node's place among the cache's guesses


class ModelDrafter(TrainedDrafter):
    """A swap leaves running requests the keys and values of the old weights, which are close enough for a guess."""

    samples = True

    def __init__(
        self, runner: ModelRunner | None, blocks: BlockManager, window: int, vocab_size: int, target_vocab_size: int
    ) -> None:
        super().__init__(runner)
        self._blocks = blocks
        self.window = window
        self._vocab_size = vocab_size
        self._target_vocab_size = target_vocab_size
        self._caches: dict[str, Cache] = {}
        self._growths: list[TreeBuilder] = []
        self._guesses = DraftOutput()

    def backlog(self, job: DraftJob) -> int:
        cache = self._update_cache(job)
        return len(cache.tokens) - cache.table.num_computed

    def submit(self, jobs: Sequence[DraftJob], pacing: Pacer) -> None:
        self._guesses = DraftOutput()
        self._growths = self._catch_up([TreeBuilder(job, self._update_cache(job)) for job in jobs])
        self._guesses.trees = {growth.job.request_id: growth.tree for growth in self._growths}
        self._grow(self._growths, pacing)

    def collect(self) -> DraftOutput:
        return self._guesses

    def grow_beyond(
        self, jobs: Sequence[DraftJob], pending: Mapping[str, TokenTree], pacer: Pacer, *, resume: bool
    ) -> dict[str, TokenTree]:
        """Trees that hold the pending ones, whoever drafted those. With `resume`, those of `submit` grow on."""
        self._guesses = DraftOutput()
        begun = {growth.job.request_id: growth for growth in self._growths} if resume else {}
        growths = [begun[job.request_id] for job in jobs if job.request_id in begun]
        growths += self._catch_up(
            [TreeBuilder(job, self._update_cache(job)) for job in jobs if job.request_id not in begun]
        )
        for growth in growths:
            self._graft(growth, pending.get(growth.job.request_id, TokenTree()))
        self._grow(growths, pacer)
        return {growth.job.request_id: growth.tree for growth in growths}

    def num_computed(self, request_id: str) -> int:
        cache = self._caches[request_id]
        return cache.start + cache.table.num_computed

    def release(self, request_id: str) -> None:
        if cache := self._caches.pop(request_id, None):
            self._blocks.release(cache.table)
        self._growths = [growth for growth in self._growths if growth.job.request_id != request_id]
        self._guesses.trees.pop(request_id, None)

    def forget(self, owner: bytes) -> None:
        self._blocks.forget(owner)
        for cache in self._caches.values():
            cache.table.is_forgotten |= cache.table.scope.startswith(owner)

    def stats(self) -> dict[str, int]:
        return {"free_blocks": self._blocks.num_free, "total_blocks": self._blocks.num_blocks}

    def _update_cache(self, job: DraftJob) -> Cache:
        """Starts on a cached prefix, or keeps the last step's guesses that came true."""
        cache, start = self._caches.get(job.request_id), self._window_start(job)
        tokens = job.tokens[start:] if start else job.tokens
        if cache is None or cache.start != start:
            if cache:
                self._blocks.release(cache.table)
            table = BlockTable(job.scope + self.name_weights(job), is_forgotten=job.is_forgotten)
            cache = self._caches[job.request_id] = Cache(table, start, tokens)
            self._blocks.reuse_prefix(table, tokens)
        cache.tokens = tokens
        if cache.guesses:
            self._blocks.commit(cache.table, tokens, cache.table.num_computed + self._keep_guesses(job, cache))
            cache.guesses = TokenTree()
        return cache

    def _window_start(self, job: DraftJob) -> int:
        return window_start(len(job.tokens), self.window)

    def _keep_guesses(self, job: DraftJob, cache: Cache) -> int:
        table = cache.table
        path = cache.guesses.follow(cache.tokens[table.num_computed : -1])
        self.executor_for(job).compact_kv(table.blocks, table.num_computed, path)
        return len(path)

    def _commit(self, cache: Cache, num_computed: int) -> None:
        self._blocks.commit(cache.table, cache.tokens, num_computed)

    def _catch_up(self, growths: list[TreeBuilder]) -> list[TreeBuilder]:
        """Computes the tokens that the draft has not seen. Returns the trees whose first level that yields."""
        budget = _MAX_CATCH_UP
        served, sequences = [], []
        for growth in sorted(growths, key=lambda growth: len(growth.cache.tokens) - growth.cache.table.num_computed):
            tokens, table = growth.cache.tokens, growth.cache.table
            start, end = table.num_computed, min(len(tokens), table.num_computed + budget)
            if end > start and self._blocks.reserve(table, len(tokens)):
                # The target may emit a padding row that the draft lacks. Any stand-in will do, for a guess.
                unread = [token if token < self._vocab_size else 0 for token in tokens[start:end]]
                served.append(growth)
                sequences.append(
                    SequenceInput(
                        unread, start, table.blocks, int(end == len(tokens)), (), self._reading(growth, [ROOT])
                    )
                )
                budget -= end - start
        for growth, sequence, logits in zip(served, sequences, self._execute(served, sequences), strict=True):
            self._commit(growth.cache, sequence.end_slot)
            if sequence.num_logits:
                self._add_children(growth, ROOT, 0, logits[0])
        return [growth for growth in served if growth.tree]

    def _graft(self, growth: TreeBuilder, other: TokenTree) -> None:
        tree = growth.tree
        nodes = {edge: node for node, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
        places = {ROOT: (ROOT, 0)}  # where a node of the other tree went, and its depth
        for node, (parent, token) in enumerate(zip(other.parents, other.tokens, strict=True)):
            if parent in places and token < self._vocab_size:
                own_parent, depth = places[parent]
                if (own := nodes.get((own_parent, token))) is None:
                    own = tree.add(token, own_parent, other.confidences[node])
                    self._offer_leaf(growth, own, depth + 1)
                if own in growth.leaves or own in growth.cached_index:
                    places[node] = own, depth + 1

    def _grow(self, growths: list[TreeBuilder], pacer: Pacer) -> None:
        while frontier := self._choose_frontier(growths, pacer):
            self._expand(frontier)
            growths = [growth for growth, _ in frontier]  # a tree that is passed over has stopped growing

    def _choose_frontier(self, growths: list[TreeBuilder], pacer: Pacer) -> list[tuple[TreeBuilder, list[int]]]:
        chosen = {growth.job.request_id: list(growth.leaves) for growth in growths if not growth.job.is_paced}
        if paced := {growth.job.request_id: growth for growth in growths if growth.job.is_paced}:
            trees = {request_id: growth.tree for request_id, growth in paced.items()}
            leaves = {request_id: growth.leaves for request_id, growth in paced.items()}
            chosen |= pacer(trees, leaves, sum(map(len, chosen.values())))
        frontier = []
        for growth in growths:
            if nodes := chosen.get(growth.job.request_id):
                num_slots = len(growth.cache.tokens) + len(growth.cache.guesses) + len(nodes)
                if self._blocks.reserve(growth.cache.table, num_slots):
                    frontier.append((growth, nodes))
        return frontier

    def _expand(self, frontier: list[tuple[TreeBuilder, list[int]]]) -> None:
        sequences = []
        for growth, nodes in frontier:
            table, cached = growth.cache.table, growth.cache.guesses
            first_slot = len(growth.cache.tokens) + len(cached)
            for node in nodes:
                parent = growth.cached_index.get(growth.tree.parents[node], ROOT)
                growth.cached_index[node] = cached.add(growth.tree.tokens[node], parent, 0)
            tokens, sampling = cached.tokens[-len(nodes) :], self._reading(growth, nodes)
            sequences.append(SequenceInput(tokens, first_slot, table.blocks, len(nodes), cached.parents, sampling))
        growths = [growth for growth, _ in frontier]
        for (growth, nodes), logits in zip(frontier, self._execute(growths, sequences), strict=True):
            for node, row in zip(nodes, logits, strict=True):
                self._add_children(growth, node, growth.leaves.pop(node), row)

    def _reading(self, growth: TreeBuilder, nodes: list[int]) -> SamplingMetadata | None:
        job = growth.job
        if job.speculation.verifier is not Verifier.COUPLED or job.sampler.constraint:
            return None
        return SamplingMetadata(job.sampler, job.tokens, growth.tree, nodes, max(job.shape), 0, self._target_vocab_size)

    def _add_children(self, growth: TreeBuilder, node: int, depth: int, logits: Row) -> None:
        job, tree = growth.job, growth.tree
        first_child = len(tree)
        logits = logits if isinstance(logits, SampledRow) else logits[: self._target_vocab_size]
        add_children(tree, node, job.shape[depth], logits, job.tokens, job.sampler, job.speculation.verifier)
        for child in range(first_child, len(tree)):
            self._offer_leaf(growth, child, depth + 1)

    def _offer_leaf(self, growth: TreeBuilder, node: int, depth: int) -> None:
        job = growth.job
        ends_reply = job.is_paced and growth.tree.tokens[node] in job.sampler.end_tokens
        if depth < len(job.shape) and len(growth.cache.tokens) + depth <= self.window and not ends_reply:
            growth.leaves[node] = depth

    def _execute(self, growths: list[TreeBuilder], sequences: list[SequenceInput]) -> list[Sequence[Row]]:
        return self.execute([growth.job for growth in growths], sequences, self._guesses)
