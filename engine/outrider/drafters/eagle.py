"""Drafts with an EAGLE-3 head. Its row for a token also reads the target's hidden states at the token before."""

from collections.abc import Sequence

from outrider.batch import Segment
from outrider.drafters.base import DraftJob
from outrider.drafters.model import Cache, ModelDrafter
from outrider.drafters.window import window_start
from outrider.executor import Executor
from outrider.heads.eagle import EagleExecutor
from outrider.sampling import Row


class EagleDrafter(ModelDrafter):
    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current and super().serves(job)

    def _window_start(self, job: DraftJob) -> int:
        return 1 + window_start(len(job.tokens) - 1, self.window)

    def _keep_guesses(self, job: DraftJob, cache: Cache) -> int:
        """Those that came true are read again, with the target's hidden states in place of its own."""
        return 0

    def _run_pass(self, executor: Executor, jobs: list[DraftJob], segments: list[Segment]) -> list[Sequence[Row]]:
        assert isinstance(executor, EagleExecutor)
        if not segments[0].tree_parents:
            executor.fuse([self._point_at_features(job, segment) for job, segment in zip(jobs, segments, strict=True)])
        return executor.execute(segments)

    def _point_at_features(self, job: DraftJob, segment: Segment) -> Segment:
        offset = self._caches[job.request_id].start - 1
        slots = [job.target_slot(offset + slot) for slot in range(segment.first_slot, segment.end_slot)]
        return Segment(slots, segment.first_slot, segment.blocks, 0)
