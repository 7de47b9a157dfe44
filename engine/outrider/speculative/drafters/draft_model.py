"""Drafts with a small model that shares the target's tokenizer, and has a paged KV cache of its own."""

from functools import partial
from typing import TYPE_CHECKING

from outrider.core.block_manager import BlockManager, BlockTable
from outrider.errors import StartupError
from outrider.names import MODEL
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.autoregressive import AutoregressiveDrafter, DraftCache
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.context_window import limit_window, window_start
from outrider.speculative.drafters.spec import BuildContext, BuiltDrafter, DrafterPlan, DrafterSpec, PlanContext
from outrider.speculative.drafters.trained import Swappable
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.profiler import Profiler
from outrider.tree import TokenTree

if TYPE_CHECKING:
    from outrider.models.checkpoint import Checkpoint
    from outrider.models.linear_weight import WeightFormat
    from outrider.runner.loader import LoadedModels
    from outrider.text.tokenizer import Tokenizer

DRAFT = "draft"  # its role among the loaded models


class ModelDrafter(AutoregressiveDrafter):
    """After a swap, running requests keep the old weights' keys and values, which are close enough for drafting."""

    def __init__(
        self, runner: SwappableRunner | None, blocks: BlockManager, window: int, vocab_size: int, target_vocab_size: int
    ) -> None:
        super().__init__(runner, blocks, window, vocab_size, target_vocab_size)
        self._caches: dict[str, DraftCache] = {}

    def prepare(self, job: DraftJob) -> None:
        """Starts a new request on a cached prefix. For a running one, keeps its accepted draft tokens cached."""
        cache, start = self._caches.get(job.request_id), self._window_start(job)
        tokens = job.tokens[start:] if start else job.tokens
        if cache is None or cache.start != start:
            if cache:
                self._blocks.release(cache.table)
            table = BlockTable(job.scope + self.name_weights(job), is_forgotten=job.is_forgotten)
            cache = self._caches[job.request_id] = DraftCache(table, start, tokens)
            self._blocks.reuse_prefix(table, tokens)
        cache.tokens = tokens
        if cache.draft_tokens:
            self._blocks.commit(cache.table, tokens, cache.table.num_computed + self._keep_accepted(job, cache))
            cache.draft_tokens = TokenTree()

    def num_computed(self, request_id: str) -> int:
        cache = self._caches[request_id]
        return cache.start + cache.table.num_computed

    def release(self, request_id: str) -> None:
        if cache := self._caches.pop(request_id, None):
            self._blocks.release(cache.table)
        super().release(request_id)

    def forget(self, owner: bytes) -> None:
        self._blocks.forget(owner)
        for cache in self._caches.values():
            cache.table.is_forgotten |= cache.table.scope.startswith(owner)

    def stats(self) -> dict[str, int]:
        return {"free_blocks": self._blocks.num_free, "total_blocks": self._blocks.num_blocks}

    def _cache_of(self, job: DraftJob) -> DraftCache:
        return self._caches[job.request_id]

    def _after_prefill(self, cache: DraftCache, num_computed: int) -> None:
        self._blocks.commit(cache.table, cache.tokens, num_computed)

    def _window_start(self, job: DraftJob) -> int:
        return window_start(len(job.tokens), self.window)

    def _keep_accepted(self, job: DraftJob, cache: DraftCache) -> int:
        """Returns how many of the cached draft tokens now count as computed."""
        table = cache.table
        path = cache.draft_tokens.follow(cache.tokens[table.num_computed : -1])
        self.runner_for(job).compact_kv(table.blocks, table.num_computed, path)
        return len(path)


def build_model_drafter(
    draft: "Checkpoint",
    models: "LoadedModels",
    quantization: "WeightFormat | None",
    profiler: Profiler,
    target_vocab_size: int,
) -> tuple[ModelDrafter, CostModel, Swappable]:
    from outrider.models.checkpoint import open_replacement

    runner, config = models.runners[DRAFT], draft.config
    cost = profiler.profile(runner, config, draft.num_parameters, f"{MODEL} {quantization}", is_drafter=True)
    window = limit_window(cost, min(config.max_positions, models.size.max_model_len))
    drafter = ModelDrafter(runner, BlockManager(models.size.num_blocks), window, config.vocab_size, target_vocab_size)
    return drafter, cost, Swappable(drafter, runner, partial(open_replacement, config=config))


def _plan(setup: PlanContext) -> DrafterPlan:
    from outrider.models.checkpoint import Checkpoint

    assert setup.folder is not None
    draft, vocab_size = Checkpoint(setup.folder), setup.target.config.vocab_size
    _check_same_vocabulary(setup.tokenizer, draft)

    def build(context: BuildContext) -> BuiltDrafter:
        return BuiltDrafter(
            *build_model_drafter(draft, context.models, context.quantization, context.profiler, vocab_size)
        )

    return DrafterPlan(build, models={DRAFT: draft})


def _check_same_vocabulary(tokenizer: "Tokenizer", draft: "Checkpoint") -> None:
    """Compares tokens, not embedding sizes: models of one family often pad theirs differently."""
    from outrider.text.tokenizer import Tokenizer

    ours, theirs = tokenizer.vocabulary(), Tokenizer(draft.folder).vocabulary()
    if ours != theirs:
        token = min(token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token))
        in_target, in_draft = (repr(pieces[token]) if token in pieces else "missing" for pieces in (ours, theirs))
        raise StartupError(
            f"the draft {draft.name} has a different tokenizer: "
            f"id {token} is {in_target} in the target's and {in_draft} in the draft's"
        )


# Any folder that no head has claimed is a whole model.
DRAFTERS = (DrafterSpec(name=MODEL, order=70, plan=_plan, matches=lambda config: True),)
