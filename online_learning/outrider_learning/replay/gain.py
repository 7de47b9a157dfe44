"""Works out what learning has gained, from replays of the server as it is and as it was when new."""

from collections.abc import Mapping, Sequence

from outrider_learning.gate import MIN_PROMPTS
from outrider_learning.log.record import Record
from outrider_learning.registry.gain import Figures
from outrider_learning.replay.replayer import Arm, Replayed, Replayer, Weights
from outrider_learning.speed_ratio import paired_ratio

NUM_ARMS = 3  # that run a drafter


class GainReplay:
    def __init__(self, replayer: Replayer, weights: Mapping[str, Weights], records: Sequence[Record]) -> None:
        """`weights` are those that serve, by lineage."""
        self._records = records
        self._now = replayer.replay(Arm(weights), records)
        self._baselines = {
            "over_plain": replayer.replay_plain(records),
            "over_base": replayer.replay(Arm(remembers=False), records),
            "over_base_draft": replayer.replay(Arm(), records),
        }

    def summarize(self, records: Sequence[Record]) -> Figures | None:
        """Returns the figures of some of the records, or None if they are too few."""
        ids = {record.id for record in records}
        places = [place for place, record in enumerate(self._records) if record.id in ids and self._now[place].tokens]
        if len(places) < MIN_PROMPTS:
            return None
        ratios = {
            name: paired_ratio([(self._now[place].work, results[place].work) for place in places])
            for name, results in self._baselines.items()
        }
        total = Replayed(*map(sum, zip(*(self._now[place] for place in places), strict=True)))
        return Figures.model_validate(
            {name: ratio.value for name, ratio in ratios.items() if ratio}
            | {
                "intervals": {name: (ratio.low, ratio.high) for name, ratio in ratios.items() if ratio},
                "tokens_per_s": total.tokens / total.seconds,
                "tokens_per_step": total.tokens / total.steps,
                "prompts": len(places),
                "tokens": total.tokens,
            }
        )
