"""Times a step's phases, for the cost models to learn from and for the statistics."""

from collections.abc import Callable, Sequence

from outrider.core.batch import BatchShape, SequenceInput
from outrider.speculative.goodput.controller import Controller


class StepTimer:
    """One step's time is drafting, the target's forward pass with its commit (verify), and the rest (control)."""

    def __init__(self, controller: Controller, clock: Callable[[], float]) -> None:
        self._controller = controller
        self._stats = controller.stats
        self._clock = clock
        self._phase_started = clock()
        self._draft_seconds = 0.0
        self._predicted_draft_seconds = 0.0

    def add_drafting(self, drafter: str, passes: Sequence[BatchShape], seconds: float) -> None:
        self._draft_seconds += seconds
        self._stats.seconds[f"draft_{drafter}"] += seconds
        if (cost := self._controller.drafters[drafter]) and passes:
            self._predicted_draft_seconds += cost.per_call + sum(map(cost.predict, passes))
            cost.observe(passes, seconds)

    def begin_verify(self) -> None:
        self._stats.seconds["control"] += self._end_phase() - self._draft_seconds

    def end_verify(self, sequences: Sequence[SequenceInput], num_emitted: int, expected_tokens: float | None) -> None:
        """`expected_tokens` is what the controller predicted, if it chose all of the step's trees."""
        stats, seconds, shape = self._stats, self._end_phase(), BatchShape.of_sequences(sequences)
        stats.num_steps += 1
        stats.seconds["verify"] += seconds
        stats.lengths.update([len(sequence.tree_parents) for sequence in sequences if sequence.num_logits])
        stats.plain_seconds += seconds * self._plain_ratio(sequences, shape, num_emitted)
        if expected_tokens is not None:
            predicted_seconds = self._controller.target.predict(shape) + self._predicted_draft_seconds
            stats.compare(expected_tokens, predicted_seconds, num_emitted, seconds + self._draft_seconds)
        self._controller.learn_target_time(shape, seconds)

    def end_step(self) -> None:
        self._stats.seconds["control"] += self._end_phase()

    def _end_phase(self) -> float:
        started, self._phase_started = self._phase_started, self._clock()
        return self._phase_started - started

    def _plain_ratio(self, sequences: Sequence[SequenceInput], shape: BatchShape, num_emitted: int) -> float:
        """The predicted time of the plain steps that would emit as many tokens, over that of this forward pass."""
        if not any(sequence.tree_parents for sequence in sequences):
            return 1.0
        target = self._controller.target
        first = BatchShape.of((each.tree_start - each.first_slot, each.first_slot) for each in sequences)
        further = BatchShape.of((1, each.tree_start) for each in sequences if each.num_logits)
        num_further = max(0.0, num_emitted / further.num_tokens - 1)
        return (target.predict(first) + num_further * target.predict(further)) / target.predict(shape)
