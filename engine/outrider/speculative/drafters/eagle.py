"""Drafts with an EAGLE-3 head. Its row for a token also reads the target's hidden states at the token before."""

from collections.abc import Sequence

from outrider.core.batch import SequenceInput
from outrider.runner.model_runner import ModelRunner
from outrider.sampling.sampler import Row
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.context_window import window_start
from outrider.speculative.drafters.draft_model import Cache, ModelDrafter
from outrider.speculative.heads.eagle import EagleRunner


class EagleDrafter(ModelDrafter):
    def serves(self, job: DraftJob) -> bool:
        return job.target_is_current and super().serves(job)

    def _window_start(self, job: DraftJob) -> int:
        return 1 + window_start(len(job.tokens) - 1, self.window)

    def _keep_guesses(self, job: DraftJob, cache: Cache) -> int:
        """Those that came true are read again, with the target's hidden states in place of its own."""
        return 0

    def _run_pass(
        self, runner: ModelRunner, jobs: list[DraftJob], sequences: list[SequenceInput]
    ) -> list[Sequence[Row]]:
        assert isinstance(runner, EagleRunner)
        if not sequences[0].tree_parents:
            runner.fuse([self._point_at_features(job, sequence) for job, sequence in zip(jobs, sequences, strict=True)])
        return runner.execute(sequences)

    def _point_at_features(self, job: DraftJob, sequence: SequenceInput) -> SequenceInput:
        offset = self._caches[job.request_id].start - 1
        slots = [job.target_slot(offset + slot) for slot in range(sequence.first_slot, sequence.end_slot)]
        return SequenceInput(slots, sequence.first_slot, sequence.blocks, 0)
