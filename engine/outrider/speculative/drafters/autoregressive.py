"""Grows draft trees with a model that predicts one token at a time: one forward pass for each level of the trees."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from outrider.core.batch import SequenceInput
from outrider.core.block_manager import BlockManager, BlockTable
from outrider.runner.base import SwappableRunner
from outrider.sampling.sampler import Row, SampledRow, SamplingMetadata
from outrider.sampling.verify import add_children
from outrider.speculation_params import Verifier
from outrider.speculative.drafters.base import DraftJob, DraftOutput, ExpansionPolicy
from outrider.speculative.drafters.trained import TrainedDrafter
from outrider.tree import ROOT, TokenTree

_MAX_PREFILL_TOKENS = 1024  # in a step, which bounds how long a request that arrives meanwhile has to wait


@dataclass
class DraftCache:
    """One request's part of the draft's KV cache: its computed tokens, then the draft tokens that were expanded."""

    table: BlockTable
    start: int  # the index in the request's tokens at which the draft's context window begins
    tokens: Sequence[int]  # those in the context window
    draft_tokens: TokenTree = field(default_factory=TokenTree)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.table.num_computed


@dataclass
class TreeBuilder:
    """One request's tree, while it grows."""

    job: DraftJob
    cache: DraftCache
    tree: TokenTree = field(default_factory=TokenTree)
    leaves: dict[int, int] = field(default_factory=dict)  # the nodes that may still get children, and their depths
    cached_index: dict[int, int] = field(default_factory=dict)  # a node's index in `cache.draft_tokens`


class AutoregressiveDrafter(TrainedDrafter):
    """A subclass says where a request's keys and values are kept."""

    samples = True

    def __init__(
        self, runner: SwappableRunner | None, blocks: BlockManager, window: int, vocab_size: int, target_vocab_size: int
    ) -> None:
        super().__init__(runner)
        self.window = window  # the most tokens of context that it attends to
        self._blocks = blocks
        self._vocab_size = vocab_size
        self._target_vocab_size = target_vocab_size
        self._builders: list[TreeBuilder] = []

    def num_uncomputed(self, job: DraftJob) -> int:
        return self._cache_of(job).num_uncomputed

    def submit(self, jobs: Sequence[DraftJob], pacing: ExpansionPolicy) -> None:
        self._output = DraftOutput()
        self._builders = self._prefill(jobs)
        self._output.trees = {builder.job.request_id: builder.tree for builder in self._builders}
        self._grow(self._builders, pacing)

    def grow_beyond(
        self, jobs: Sequence[DraftJob], pending: Mapping[str, TokenTree], policy: ExpansionPolicy, *, resume: bool
    ) -> dict[str, TokenTree]:
        """Returns trees that contain the `pending` ones and go deeper. `resume` continues those of `submit`."""
        self._output = DraftOutput()
        begun = {builder.job.request_id: builder for builder in self._builders} if resume else {}
        builders = [begun[job.request_id] for job in jobs if job.request_id in begun]
        builders += self._prefill([job for job in jobs if job.request_id not in begun])
        for builder in builders:
            self._graft(builder, pending.get(builder.job.request_id, TokenTree()))
        self._grow(builders, policy)
        return {builder.job.request_id: builder.tree for builder in builders}

    def release(self, request_id: str) -> None:
        super().release(request_id)
        self._builders = [builder for builder in self._builders if builder.job.request_id != request_id]

    @abstractmethod
    def _cache_of(self, job: DraftJob) -> DraftCache:
        """The request's cache as `prepare` left it."""

    def _after_prefill(self, cache: DraftCache, num_computed: int) -> None:
        """Called when the first `num_computed` of a cache's tokens have been through the draft."""

    def _prefill(self, jobs: Sequence[DraftJob]) -> list[TreeBuilder]:
        """Prefills what the draft has not seen, shortest first. Returns the builders that got their first level."""
        budget = _MAX_PREFILL_TOKENS
        served, sequences = [], []
        builders = [TreeBuilder(job, self._cache_of(job)) for job in jobs]
        for builder in sorted(builders, key=lambda builder: builder.cache.num_uncomputed):
            tokens, table = builder.cache.tokens, builder.cache.table
            start, end = table.num_computed, min(len(tokens), table.num_computed + budget)
            if end > start and self._blocks.reserve(table, len(tokens)):
                # The target may emit a padding token that the draft has no embedding for. Any other will do for it.
                chunk = [token if token < self._vocab_size else 0 for token in tokens[start:end]]
                sampling = self._sampling_metadata(builder, [ROOT])
                served.append(builder)
                sequences.append(SequenceInput(chunk, start, table.blocks, int(end == len(tokens)), (), sampling))
                budget -= end - start
        for builder, sequence, logits in zip(served, sequences, self._execute(served, sequences), strict=True):
            self._after_prefill(builder.cache, sequence.end_slot)
            if sequence.num_logits:
                self._add_children(builder, ROOT, 0, logits[0])
        return [builder for builder in served if builder.tree]

    def _graft(self, builder: TreeBuilder, other: TokenTree) -> None:
        """Adds the nodes of another tree that the builder's lacks, as leaves that may be expanded."""
        tree = builder.tree
        nodes = {edge: node for node, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
        places = {ROOT: (ROOT, 0)}  # by node of the other tree: its node in this one, and its depth
        for node, (parent, token) in enumerate(zip(other.parents, other.tokens, strict=True)):
            if parent in places and token < self._vocab_size:
                own_parent, depth = places[parent]
                if (own := nodes.get((own_parent, token))) is None:
                    own = tree.add(token, own_parent, other.confidences[node])
                    self._offer_leaf(builder, own, depth + 1)
                if own in builder.leaves or own in builder.cached_index:
                    places[node] = own, depth + 1

    def _grow(self, builders: list[TreeBuilder], policy: ExpansionPolicy) -> None:
        while frontier := self._choose_frontier(builders, policy):
            self._expand(frontier)
            builders = [builder for builder, _ in frontier]  # a tree that is passed over has stopped growing

    def _choose_frontier(
        self, builders: list[TreeBuilder], policy: ExpansionPolicy
    ) -> list[tuple[TreeBuilder, list[int]]]:
        """Returns the leaves of each tree that the next forward pass expands."""
        chosen = {builder.job.request_id: list(builder.leaves) for builder in builders if not builder.job.is_adaptive}
        if adaptive := {builder.job.request_id: builder for builder in builders if builder.job.is_adaptive}:
            trees = {request_id: builder.tree for request_id, builder in adaptive.items()}
            leaves = {request_id: builder.leaves for request_id, builder in adaptive.items()}
            chosen |= policy(trees, leaves, sum(map(len, chosen.values())))
        frontier = []
        for builder in builders:
            if nodes := chosen.get(builder.job.request_id):
                num_slots = len(builder.cache.tokens) + len(builder.cache.draft_tokens) + len(nodes)
                if self._blocks.reserve(builder.cache.table, num_slots):
                    frontier.append((builder, nodes))
        return frontier

    def _expand(self, frontier: list[tuple[TreeBuilder, list[int]]]) -> None:
        sequences = []
        for builder, nodes in frontier:
            table, cached = builder.cache.table, builder.cache.draft_tokens
            first_slot = len(builder.cache.tokens) + len(cached)
            for node in nodes:
                parent = builder.cached_index.get(builder.tree.parents[node], ROOT)
                builder.cached_index[node] = cached.add(builder.tree.tokens[node], parent, 0)
            tokens, sampling = cached.tokens[-len(nodes) :], self._sampling_metadata(builder, nodes)
            sequences.append(SequenceInput(tokens, first_slot, table.blocks, len(nodes), cached.parents, sampling))
        builders = [builder for builder, _ in frontier]
        for (builder, nodes), logits in zip(frontier, self._execute(builders, sequences), strict=True):
            for node, row in zip(nodes, logits, strict=True):
                self._add_children(builder, node, builder.leaves.pop(node), row)

    def _sampling_metadata(self, builder: TreeBuilder, nodes: list[int]) -> SamplingMetadata | None:
        job = builder.job
        if job.speculation.verifier is not Verifier.COUPLED or job.sampler.constraint:
            return None
        return SamplingMetadata(
            job.sampler, job.tokens, builder.tree, nodes, max(job.shape), 0, self._target_vocab_size
        )

    def _add_children(self, builder: TreeBuilder, node: int, depth: int, logits: Row) -> None:
        job, tree = builder.job, builder.tree
        first_child = len(tree)
        logits = logits if isinstance(logits, SampledRow) else logits[: self._target_vocab_size]
        add_children(tree, node, job.shape[depth], logits, job.tokens, job.sampler, job.speculation.verifier)
        for child in range(first_child, len(tree)):
            self._offer_leaf(builder, child, depth + 1)

    def _offer_leaf(self, builder: TreeBuilder, node: int, depth: int) -> None:
        job = builder.job
        ends_reply = job.is_adaptive and builder.tree.tokens[node] in job.sampler.end_tokens
        if depth < len(job.shape) and len(builder.cache.tokens) + depth <= self.window and not ends_reply:
            builder.leaves[node] = depth

    def _execute(self, builders: list[TreeBuilder], sequences: list[SequenceInput]) -> list[Sequence[Row]]:
        return self.execute([builder.job for builder in builders], sequences)
