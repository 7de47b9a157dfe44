"""Now and then gives an idle drafter one request, since its estimates could otherwise never improve."""

from collections import defaultdict
from collections.abc import Mapping

from outrider.core.batch import BatchShape
from outrider.speculative.goodput.cost_model import CostModel

ORDINARY_UNCOMPUTED = 8  # tokens that a draft may lag by after a normal step; more than this counts as a prefill
_PROBE_STEPS = 4
_PROBE_SHARE, _ALL_PROBES_SHARE = 0.005, 0.01  # of the time of steps without a drafter: to probe it, and all of them


class Probes:
    def __init__(self) -> None:
        self.num_begun = 0
        self._saved_seconds: defaultdict[str, float] = defaultdict(float)  # by drafter
        self._running: dict[str, tuple[str, int]] = {}  # by drafter: the request, and the steps that it has left

    def reset(self, drafter: str) -> None:
        """The drafter is in use."""
        self._saved_seconds[drafter] = 0.0

    def save(self, passed_over: list[str], seconds: float) -> None:
        """Only steps that pass a drafter over earn probes, or the few requests that can be probed would pay for all."""
        for drafter in passed_over:
            self._saved_seconds[drafter] += seconds * min(_PROBE_SHARE, _ALL_PROBES_SHARE / len(passed_over))

    def choose(self, drafter: str, cost: CostModel, requests: Mapping[str, tuple[int, int]]) -> str | None:
        """`requests` has, by id, how many tokens the drafter would have to prefill, and the length."""
        request_id, steps_left = self._running.pop(drafter, ("", 0))
        if not steps_left or request_id not in requests:
            request_id, steps_left = min(requests, key=requests.__getitem__), _PROBE_STEPS
            num_uncomputed, length = requests[request_id]
            context = int(min(length, cost.window))
            seconds = _PROBE_STEPS * (cost.per_call + cost.predict(BatchShape(1, context, context)))
            if seconds + cost.prefill_seconds(num_uncomputed - 1, context) > self._saved_seconds[drafter]:
                return None
            self._saved_seconds[drafter] = 0.0
            self.num_begun += 1
        # The steps of a long prefill test no draft token, so they do not count towards the probe.
        self._running[drafter] = request_id, steps_left - (requests[request_id][0] <= ORDINARY_UNCOMPUTED)
        return request_id
