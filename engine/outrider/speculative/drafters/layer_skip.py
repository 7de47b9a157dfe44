"""Drafts with the target itself, skipping some attention and MLP blocks (SWIFT). It has no weights or cache of its own.

Its keys and values go into slots that the target's next forward pass overwrites, so they never affect the target.
It saves no DeltaNet state, since only the target's own pass is asked to.
Now and then it runs a trial of a slightly different set of skipped blocks, and keeps the better set.
"""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from outrider.core.batch import Array, SequenceInput
from outrider.core.block_manager import BLOCK_SIZE, BlockTable
from outrider.core.pooled_blocks import PooledBlockManager
from outrider.errors import StartupError
from outrider.models.config import ModelConfig, SkippedLayers
from outrider.runner.base import SwappableRunner
from outrider.sampling.sampler import log_softmax
from outrider.speculative.drafters.autoregressive import AutoregressiveDrafter, DraftCache
from outrider.speculative.drafters.base import DraftContext, DraftJob
from outrider.speculative.drafters.spec import BuildContext, BuiltDrafter, DrafterPlan, DrafterSpec, PlanContext
from outrider.step.adapters import with_adapters
from outrider.step.records import Accepted, PackedBatch

if TYPE_CHECKING:
    from outrider.runner.model_runner import LocalModelRunner

SELF = "self"
_SKIPPED_SHARE = 0.45
_CALLS_PER_TRIAL = 16  # so that the search takes a fixed share of the drafter's time
_MAX_FRUITLESS_TRIALS = 300
_MIN_GAIN = 0.1  # in nats a token, since one block of tokens gives a noisy score


def initial_skips(num_layers: int) -> SkippedLayers:
    """Returns skips that are spread over the middle layers, which matter least."""
    first = min(2, num_layers // 4)
    last = max(first, num_layers - 2 - num_layers // 8)
    layers = frozenset(np.linspace(first, last, max(1, int(num_layers * _SKIPPED_SHARE))).round().astype(int).tolist())
    return SkippedLayers(layers, layers)


class LayerSkipDrafter(AutoregressiveDrafter):
    def __init__(self, target: "LocalModelRunner", context: BuildContext, config: ModelConfig, *, learns: bool) -> None:
        self._target = target
        self._skips = initial_skips(config.num_layers)
        self.runner = target.with_skipped_layers(self._skips)
        sizes = context.models.size.max_model_len, config.vocab_size
        super().__init__(self.runner, context.kernels, context.target_blocks, context.target_writer, *sizes)
        self._tables = self._tables._replace(num_computed=None)  # only the target's own pass computes a token
        self._skippable = frozenset(range(config.num_layers - 1))
        self._trials_left = _MAX_FRUITLESS_TRIALS if learns else 0
        self._num_trials = self._calls_since_trial = 0
        self._random = random.Random(0)
        self._trial_job: DraftJob | None = None

    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current

    def prepare(self, jobs: Sequence[DraftJob]) -> list[int]:
        return [1] * len(jobs)

    def submit(self, jobs: Sequence[DraftJob], context: DraftContext, *extension: Any) -> None:
        super().submit(jobs, context)
        self._calls_since_trial += 1
        if self._trials_left and self._calls_since_trial >= _CALLS_PER_TRIAL:
            self._trial_job = next(filter(_suits_trial, jobs), None)

    def flush(self) -> None:
        """Runs a trial if one is due. In `submit`, the controller would count its time as drafting."""
        job, self._trial_job = self._trial_job, None
        scratch = BlockTable(b"")
        if job and self._blocks.reserve(scratch, BLOCK_SIZE):
            try:
                if (first_block := self._find_trial_block(job, scratch)) is not None:
                    self._try_other_skips(job, first_block, scratch)
            finally:
                self._blocks.release(scratch)

    def keep_accepted(self, accepted: Accepted | None) -> None:
        self._runs = []

    def stats(self) -> dict[str, Any]:
        skipped = {block: sorted(layers) for block, layers in self._skips._asdict().items()}
        return {"skipped": skipped, "trials": self._num_trials}

    def _caches_of(self, jobs: Sequence[DraftJob]) -> list[DraftCache]:
        return [DraftCache(job.target) for job in jobs if job.target]

    def _forward(self, runner: SwappableRunner, packed: PackedBatch, *, is_first: bool) -> tuple[Array, Array | None]:
        numbers = [job.adapter for job in self._runs[-1].jobs]
        return runner.submit(with_adapters(packed.batch, numbers, self._kernels)), None

    def _find_trial_block(self, job: DraftJob, scratch: BlockTable) -> int | None:
        """Returns the reply's last full block or, if the pages before that are gone, a next one that is half full."""
        last = _last_full_block(job)
        if not isinstance(self._blocks, PooledBlockManager):
            return last
        assert job.target is not None
        pages = self._blocks.pages
        pages.start(scratch, 0, ())
        if not pages.attach(scratch, BLOCK_SIZE):
            return None
        pages.flush()
        found = pages.find_boundary(job.target.blocks[:last])
        if found < last and len(job.tokens) - (last + 1) * BLOCK_SIZE > BLOCK_SIZE // 2:
            found = pages.find_boundary(job.target.blocks[: last + 1])
        return found if found >= last else None

    def _try_other_skips(self, job: DraftJob, first_block: int, scratch: BlockTable) -> None:
        """Scores new skips against the present ones on one of the reply's blocks, recomputed in a scratch block."""
        assert job.target is not None
        start = first_block * BLOCK_SIZE
        tokens = job.tokens[start : start + BLOCK_SIZE + 1]
        blocks = job.target.blocks[:first_block] + scratch.blocks
        sequence = SequenceInput(tokens[:-1], start, blocks, len(tokens) - 1, adapter=job.adapter)

        def score(runner: "LocalModelRunner") -> float:
            [logits] = runner.execute([sequence])
            return float(np.mean([log_softmax(row)[token] for row, token in zip(logits, tokens[1:], strict=True)]))

        skips = self._vary()
        self._num_trials, self._calls_since_trial, self._trials_left = self._num_trials + 1, 0, self._trials_left - 1
        runner = self._target.with_skipped_layers(skips, is_reused=False)
        if score(runner) > score(self.runner) + _MIN_GAIN:
            self._skips, self.runner, self._trials_left = skips, runner, _MAX_FRUITLESS_TRIALS
            runner.capture_in_background()
            self.swap(runner)
            self.base = runner  # its weights are the target's whatever it skips, so it has no versions

    def _vary(self) -> SkippedLayers:
        """Returns the skips with one block exchanged for another of its kind, which leaves the cost as it is."""
        sets, kind = list(self._skips), self._random.randrange(2)
        if kept := sorted(self._skippable - sets[kind]):
            sets[kind] ^= {self._random.choice(sorted(sets[kind])), self._random.choice(kept)}
        return SkippedLayers(*sets)


def _last_full_block(job: DraftJob) -> int:
    return (len(job.tokens) - 1) // BLOCK_SIZE - 1


def _suits_trial(job: DraftJob) -> bool:
    return job.sampler.params.store and _last_full_block(job) * BLOCK_SIZE >= job.sampler.num_prompt_tokens - 1


def _plan(setup: PlanContext) -> DrafterPlan:
    from outrider.runner.loader import TARGET

    target = setup.target
    if target.shard.size > 1 or target.config.num_layers < 2:
        raise StartupError("the self drafter needs a target of two layers or more, without tensor parallelism")

    def build(context: BuildContext) -> BuiltDrafter:
        drafter = LayerSkipDrafter(context.models.runners[TARGET], context, target.config, learns=setup.config.learn)
        identity = f"{SELF} {context.models.weights[TARGET]}"
        cost = context.profiler.profile(
            drafter.runner, target.config, target.num_active_parameters, identity, is_drafter=True
        )
        return BuiltDrafter(drafter, cost)

    return DrafterPlan(build, num_graphed=2)


DRAFTERS = (DrafterSpec(name=SELF, order=80, plan=_plan),)
