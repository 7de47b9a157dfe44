"""Finds the replicas of each role through Ray Serve, and calls a method on all of them."""

import asyncio
import time
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError

from outrider.errors import StartupError, first_line
from outrider_learning.last_error import LastError, first_error
from outrider_services.rpc.discovery import Question, Role

# Three applications, because Serve routes to none of one's deployments until all of them have started.
SERVING, DRAFTING, TRAINING = "outrider", "outrider-draft", "outrider-trainer"
_DEPLOYMENTS = {
    "gateway": ("Gateway", SERVING),
    "target": ("Target", SERVING),
    "draft": ("Draft", DRAFTING),
    "trainer": ("Trainer", TRAINING),
}
_RETRY_S = 0.25
_SHOWN_S = 30  # an error stays in the status for this long, unless the same call is made again
_MAX_FAULTS = 20  # in a row, while a replica starts
# The errors of a replica that is starting, stopping, frozen or dead. Its absence is reported elsewhere.
_ABSENCES = (TimeoutError, asyncio.CancelledError, RayActorError, DeploymentUnavailableError, RequestCancelledError)


class ServeDiscovery:
    def __init__(self) -> None:
        self._handles: dict[Role, Any] = {}
        self._last_errors: dict[tuple[Role, Question], LastError] = {}
        self._last_fault = 0.0

    @property
    def error(self) -> str | None:
        is_recent = time.monotonic() < self._last_fault + _SHOWN_S
        return first_error(*(last_error.message for last_error in self._last_errors.values())) if is_recent else None

    async def ask(self, role: Role, question: Question, timeout: float, *arguments: object) -> list[Any]:
        return (await self._ask(role, question, timeout, *arguments))[0]

    async def wait_for(self, role: Role, question: Question) -> Any:
        """Returns the first replica's answer, waiting for as long as the role is absent or Ray is failing.

        Raises StartupError if the call keeps failing for any other reason.
        """
        num_faults = 0
        while True:
            answers, fault = await self._ask(role, question, 5)
            if answers:
                return answers[0]
            num_faults = 0 if fault is None or isinstance(fault, RayError) else num_faults + 1
            if fault and num_faults == _MAX_FAULTS:
                raise StartupError(f"cannot find the {role} through Ray Serve: {first_line(fault)}") from fault
            await asyncio.sleep(_RETRY_S)

    async def _ask(
        self, role: Role, question: Question, timeout: float, *arguments: object
    ) -> tuple[list[Any], BaseException | None]:
        try:
            results = await self._broadcast(role, question, timeout, *arguments)
        except Exception as error:
            results = [error]
        errors = [result for result in results if isinstance(result, BaseException)]
        fault = next((error for error in errors if not isinstance(error, _ABSENCES)), None)
        last_error = self._last_errors.setdefault((role, question), LastError(f"asking each {role} for its {question}"))
        if fault:
            self._last_fault = time.monotonic()
            last_error.report(fault.cause if isinstance(fault, RayTaskError) else fault)
        else:
            last_error.clear()
        return [result for result in results if not isinstance(result, BaseException)], fault

    async def _broadcast(self, role: Role, question: Question, timeout: float, *arguments: object) -> list[Any]:
        """Returns each replica's answer or error."""
        if role not in self._handles:
            try:
                self._handles[role] = await asyncio.to_thread(serve.get_deployment_handle, *_DEPLOYMENTS[role])
            except KeyError:  # it is not deployed
                return []
        # Serve's public `results_async` has one timeout for all, so a frozen replica would hide the others' answers.
        response = self._handles[role].broadcast(question, *arguments)
        calls = await asyncio.wait_for(response._fetch_replica_results_async(), timeout)
        waiting = [asyncio.wait_for(call.get_async(), timeout) for call in calls]
        return await asyncio.gather(*waiting, return_exceptions=True)
