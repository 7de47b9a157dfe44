"""Drafts with a small model that shares the target's tokenizer, and has a paged KV cache of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from outrider.core.batch import Ints
from outrider.core.block_manager import BlockManager, BlockTable
from outrider.core.pooled_blocks import PooledBlockManager
from outrider.errors import StartupError
from outrider.names import MODEL
from outrider.runner.base import SwappableRunner
from outrider.speculative.drafters.autoregressive import AutoregressiveDrafter, DraftCache, Run
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.context_window import limit_window, window_start
from outrider.speculative.drafters.spec import BuildContext, BuiltDrafter, DrafterPlan, DrafterSpec, PlanContext
from outrider.speculative.drafters.trained import Swappable
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.profiler import Profiler
from outrider.step.kernels import StepKernels
from outrider.step.records import Accepted
from outrider.step.tables import TableWriter

if TYPE_CHECKING:
    from outrider.models.checkpoint import Checkpoint
    from outrider.runner.loader import LoadedModels
    from outrider.text.tokenizer import Tokenizer

DRAFT = "draft"  # its role among the loaded models
NUM_LEARNED_VERSIONS = 2  # beside the base: the one that serves, and the one that loads


class ModelDrafter(AutoregressiveDrafter):
    """After a swap, running requests keep the old weights' keys and values, which are close enough for drafting."""

    keeps_nodes = True  # whether an accepted node's keys and values stay in the cache

    def __init__(
        self, runner: SwappableRunner | None, kernels: StepKernels, blocks: BlockManager, window: int, vocab_size: int
    ) -> None:
        super().__init__(runner, kernels, blocks, TableWriter(kernels), window, vocab_size)
        self._caches: dict[str, DraftCache] = {}

    def prepare(self, jobs: Sequence[DraftJob]) -> list[int]:
        """Starts a new request on a cached prefix, and one that has outgrown its context window on the next."""
        counts = []
        for job in jobs:
            cache = self._caches.get(job.request_id)
            if cache is None or job.max_length - cache.table.first_token > self.window:
                self.release(job.request_id)
                table = BlockTable(job.scope + self.name_weights(job), is_forgotten=job.is_forgotten)
                table.first_token = self._window_start(job)
                cache = self._caches[job.request_id] = self._open_cache(job, table)
            counts.append(cache.num_uncomputed(job))
        return counts

    def keep_accepted(self, accepted: Accepted | None) -> Callable[[], None] | None:
        """A draft replica has no `accepted`. It computes those tokens again when it is told them."""
        runs, self._runs = self._runs, []
        for run in runs if accepted and self.keeps_nodes else ():
            assert accepted is not None
            growing = run.growing
            run.runner.copy_slots(
                *self._kernels.keep_accepted(self._tables, growing.sequences, growing.cached, accepted)
            )
        if not runs:
            return None
        # A target's next step is queued by the time that this one comes back, and may be using the spare blocks.
        trims = accepted is None or not self._kernels.is_asynchronous
        return partial(self._note_progress, runs, trims, *self._kernels.download(self._tables.num_computed))

    def num_computed(self, request_id: str) -> int:
        cache = self._caches.get(request_id)
        return cache.table.first_token + cache.table.num_computed if cache else 0

    def release(self, request_id: str) -> None:
        if cache := self._caches.pop(request_id, None):
            self._blocks.release(cache.table)
        super().release(request_id)

    def forget(self, owner: bytes) -> None:
        self._blocks.forget(owner)
        for cache in self._caches.values():
            cache.table.is_forgotten |= cache.table.scope.startswith(owner)

    def stats(self) -> dict[str, int]:
        return super().stats() | self._blocks.describe()

    def _open_cache(self, job: DraftJob, table: BlockTable) -> DraftCache:
        self._blocks.reuse_prefix(table, job.tokens)
        return DraftCache(table)

    def _caches_of(self, jobs: Sequence[DraftJob]) -> list[DraftCache]:
        return [self._caches[job.request_id] for job in jobs]

    def _window_start(self, job: DraftJob) -> int:
        return window_start(job.max_length, self.window)

    def _note_progress(self, runs: list[Run], trims: bool, num_computed: Ints) -> None:
        counts, rewound = num_computed.tolist(), {}
        for run in runs:
            for job, cache in zip(run.jobs, run.caches, strict=True):
                if self._caches.get(job.request_id) is not cache:
                    continue
                table, num_slots = cache.table, len(job.tokens) - cache.table.first_token
                table.num_computed = counts[job.row]
                self._blocks.cache_full_blocks(table, job.tokens, table.num_computed)
                if 0 < num_slots == table.num_computed:  # the last token must run again, for its logits
                    table.num_computed = cache.num_queued = rewound[job.row] = num_slots - 1
                if trims:
                    self._blocks.trim(table, num_slots)
        if rewound:
            self._writer.write_computed(rewound)


def build_model_drafter(
    draft: "Checkpoint",
    models: "LoadedModels",
    profiler: Profiler,
    kernels: StepKernels,
) -> tuple[ModelDrafter, CostModel, Swappable]:
    from outrider.models.checkpoint import open_replacement
    from outrider.speculative.drafters.pooled_model import PooledModelDrafter

    runner, config = models.runners[DRAFT], draft.config
    cost = profiler.profile(runner, config, draft.num_parameters, f"{MODEL} {models.weights[DRAFT]}", is_drafter=True)
    window = limit_window(cost, min(config.max_positions, models.size.max_model_len))
    blocks = runner.create_block_manager()
    drafter = (
        PooledModelDrafter(runner, kernels, blocks, window, config.vocab_size)
        if isinstance(blocks, PooledBlockManager)
        else ModelDrafter(runner, kernels, blocks, window, config.vocab_size)
    )
    return drafter, cost, Swappable(drafter, runner, partial(open_replacement, config=config))


def _plan(setup: PlanContext) -> DrafterPlan:
    from outrider.models.checkpoint import Checkpoint

    assert setup.folder is not None
    draft = Checkpoint(setup.folder)
    _check_same_vocabulary(setup.tokenizer, draft)
    return plan_model(draft)


def plan_model(draft: "Checkpoint") -> DrafterPlan:
    def build(context: BuildContext) -> BuiltDrafter:
        return BuiltDrafter(*build_model_drafter(draft, context.models, context.profiler, context.kernels))

    return DrafterPlan(build, models={DRAFT: draft}, num_graphed=NUM_LEARNED_VERSIONS)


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
