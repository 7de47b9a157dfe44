"""A target's entry in /admin/status."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from outrider_learning.last_error import first_error
from outrider_learning.serving.hooks import TargetLearning
from outrider_services.rpc.messages import Submit
from outrider_services.workers.figures import PERIOD_S, PublishedFigures
from outrider_services.workers.model_thread import ModelThread

if TYPE_CHECKING:
    from outrider.engine import Engine


class PromptCount:
    """A running total, which only one thread adds to."""

    def __init__(self) -> None:
        self.prompts = self.tokens = 0

    def add(self, submit: Submit) -> None:
        self.prompts += len(submit.prompts)
        self.tokens += sum(len(prompt.token_ids) for prompt in submit.prompts)


class TargetFigures(PublishedFigures):
    def __init__(
        self, thread: ModelThread, engine: "Engine", learning: TargetLearning, identity: Mapping[str, Any]
    ) -> None:
        super().__init__(thread, self._describe_target)
        self._engine = engine
        self._learning = learning
        self._identity = identity
        self.posted, self.taken = PromptCount(), PromptCount()  # by the event loop, and by the engine's thread

    async def status(self) -> dict[str, Any]:
        """During a long step, the prompts that the published figures do not know of count as waiting.

        Between short steps they do not, since most of them are running by now.
        """
        status = await self.read(is_idle=not self._engine.has_work)
        num_prompts, num_tokens = status.pop("taken")
        if self._thread.busy_seconds > PERIOD_S:
            status["waiting"] += self.posted.prompts - num_prompts
            status["queued_tokens"] += self.posted.tokens - num_tokens
        return status

    def _describe_target(self) -> dict[str, Any]:
        stats = self._engine.stats()  # first, because it brings `info` up to date
        learning = self._learning.status()
        own = {
            "error": first_error(stats["error"], learning["error"]),
            "taken": (self.taken.prompts, self.taken.tokens),
        }
        return {"role": "target", **self._identity, **asdict(self._engine.info), **stats, **learning, **own}
