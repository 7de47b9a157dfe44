"""Finds replicas through Serve."""

import asyncio
import logging
from typing import Any

from ray import serve

from outrider.errors import first_line
from outrider_services.directory import Question, Role

logger = logging.getLogger(__name__)

# Three applications, because Serve routes to none of one's deployments until all of them have started.
SERVING, DRAFTING, TRAINING = "outrider", "outrider-draft", "outrider-trainer"
_PLACES = {"gateway": ("Gateway", SERVING), "target": ("Target", SERVING), "draft": ("Draft", DRAFTING)}
_RETRY_S = 0.25


class ServeDirectory:
    def __init__(self) -> None:
        self._handles: dict[Role, Any] = {}

    async def ask(self, role: Role, question: Question, timeout: float) -> list[Any]:
        try:
            if role not in self._handles:
                self._handles[role] = await asyncio.to_thread(serve.get_deployment_handle, *_PLACES[role])
            # Its public `results_async` has one timeout for all, so a frozen replica would hide the others' answers.
            results = await asyncio.wait_for(
                self._handles[role].broadcast(question)._fetch_replica_results_async(), timeout
            )
        except Exception as error:  # it is not deployed, or has no replica
            logger.debug("no %s answered: %s", role, first_line(error))
            return []
        waiting = [asyncio.wait_for(result.get_async(), timeout) for result in results]
        answers = await asyncio.gather(*waiting, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def wait_for(self, role: Role, question: Question) -> Any:
        while not (answers := await self.ask(role, question, 5)):
            await asyncio.sleep(_RETRY_S)
        return answers[0]
