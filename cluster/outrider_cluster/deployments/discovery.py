"""Finds the replicas of each role through Ray Serve, and calls a method on all of them."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError
from ray.serve.handle import DeploymentBroadcastResponse

from outrider.errors import StartupError, first_line
from outrider_cluster.deployments import address_book
from outrider_learning.last_error import LastError, first_error
from outrider_services.rpc.address import Address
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
_COLLECT_S = 0.1  # for answers that have already arrived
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

    async def addresses(self, role: Role) -> list[Address]:
        with suppress(RayActorError):  # Serve's controller is down
            await self._open_handle(role)
        return address_book.read(role)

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
        if (handle := await self._open_handle(role)) is None:
            return []
        response: DeploymentBroadcastResponse = handle.broadcast(question, *arguments)
        try:
            return await response.results_async(timeout_s=timeout, return_exceptions=True)
        except TimeoutError:
            return await asyncio.to_thread(_collect_arrived, response)

    async def _open_handle(self, role: Role) -> Any:
        """Returns None if the role is not deployed."""
        if role not in self._handles:
            try:
                handle = await asyncio.to_thread(serve.get_deployment_handle, *_DEPLOYMENTS[role])
            except KeyError:
                return None
            self._handles[role] = handle.options()  # which starts its router, and Serve's updates to that
        return self._handles[role]


def _collect_arrived(response: DeploymentBroadcastResponse) -> list[Any]:
    """Only the blocking `results` times out for each replica, so that a frozen one does not hide the others."""
    try:
        return response.results(timeout_s=_COLLECT_S, return_exceptions=True)
    except Exception:  # the time ran out before Serve had listed the replicas, and no call was sent
        return []
