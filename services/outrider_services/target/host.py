"""The target's end of the link: an engine on a thread of its own, behind an event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from outrider.errors import RequestError
from outrider.outputs import EngineInfo
from outrider_learning.replica import TargetLearning
from outrider_services.target.link import Command, Refusal, Submit, Updates

if TYPE_CHECKING:
    from outrider.engine import Engine

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class _Origin:
    connection: str
    tenant: str
    arrived: float


class EngineHost:
    """A TargetLink. The engine is not thread-safe, so every call to it is a job that runs between two steps."""

    def __init__(
        self, build_engine: Callable[[], "Engine"], learning: TargetLearning, identity: Mapping[str, Any]
    ) -> None:
        self._learning = learning
        self._build_engine = build_engine
        self._identity = identity
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopped = False
        self._outboxes: dict[str, asyncio.Queue[Updates | None]] = {}  # the event loop's alone
        self._origins: dict[str, _Origin] = {}  # by request id; the engine thread's alone

    async def start(self) -> None:
        """Returns once the engine is loaded, or raises what its constructor raised."""
        self._loop = asyncio.get_running_loop()
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=[loaded], name="engine", daemon=True)
        self._thread.start()
        await asyncio.wrap_future(loaded)
        await asyncio.to_thread(self._learning.start, self._engine, lambda call: self._between_steps(call).result())
        self.info = self._engine.info

    async def stop(self) -> None:
        await asyncio.to_thread(self._learning.stop)
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    def check_health(self) -> None:
        if self._stopped:
            raise RuntimeError("the engine's thread has stopped")

    async def listen(self, connection: str) -> AsyncIterator[EngineInfo | Updates]:
        self.check_health()
        outbox = self._outboxes[connection] = asyncio.Queue()
        try:
            yield self.info
            while (updates := await outbox.get()) is not None:
                yield updates
        finally:
            del self._outboxes[connection]
            self._jobs.put(partial(self._abort_connection, connection))

    async def send(self, connection: str, commands: Sequence[Command]) -> None:
        if connection not in self._outboxes:
            raise ConnectionError("this connection is closed")
        self._jobs.put(partial(self._apply, connection, commands))

    async def status(self) -> dict[str, Any]:
        self.check_health()
        return await asyncio.wrap_future(self._between_steps(self._describe))

    def _between_steps(self, call: Callable[[], Result]) -> Future[Result]:
        result: Future[Result] = Future()

        def job() -> None:
            if result.set_running_or_notify_cancel():
                result.set_result(call())

        self._jobs.put(job)
        return result

    def _deliver(self, updates: Mapping[str, Updates]) -> None:
        for connection, message in updates.items():
            if connection in self._outboxes:
                self._outboxes[connection].put_nowait(message)

    def _close_connections(self) -> None:
        self._stopped = True
        for outbox in self._outboxes.values():
            outbox.put_nowait(None)

    # Everything below runs on the engine's thread.

    def _run(self, loaded: Future[None]) -> None:
        try:
            self._engine = self._build_engine()
        except Exception as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            while self._run_jobs():
                self._step()
        except Exception:
            logger.exception("the engine failed")
        finally:
            self._learning.set_busy(False)
            self._loop.call_soon_threadsafe(self._close_connections)

    def _run_jobs(self) -> bool:
        """Runs the queued jobs, and sleeps on the queue while there is nothing to decode. False means stop."""
        while not (self._engine.has_work and self._jobs.empty()):
            self._learning.set_busy(self._engine.has_work)
            if (job := self._jobs.get()) is None:
                return False
            job()
        self._learning.set_busy(True)
        return True

    def _step(self) -> None:
        updates: dict[str, Updates] = defaultdict(list)
        for output in self._engine.step():
            origin = self._origins[output.request_id]
            updates[origin.connection].append(output)
            if output.finish_reason:
                del self._origins[output.request_id]
            if output.trace:
                self._learning.log(output.trace, origin.tenant, origin.arrived)
                output.trace = None  # the gateway has no use for it
        if updates:
            self._loop.call_soon_threadsafe(self._deliver, updates)

    def _apply(self, connection: str, commands: Sequence[Command]) -> None:
        for command in commands:
            if not isinstance(command, Submit):
                self._abort(command.request_ids)
            elif refusal := self._admit(connection, command):
                self._abort([prompt.request_id for prompt in command.prompts])
                updates: dict[str, Updates] = {connection: [refusal]}
                self._loop.call_soon_threadsafe(self._deliver, updates)

    def _admit(self, connection: str, submit: Submit) -> Refusal | None:
        trace = submit.is_logged and self._learning.logs
        for prompt in submit.prompts:
            request_id = prompt.request_id
            try:
                self._engine.add_request(
                    prompt.token_ids, prompt.params, request_id=request_id, tenant=submit.tenant, trace=trace
                )
            except RequestError as error:
                return Refusal(request_id, 400, str(error), error.param, error.code)
            except Exception:
                logger.exception("the engine could not take request %s", request_id)
                return Refusal(request_id, 500, "the engine could not take this request")
            self._origins[request_id] = _Origin(connection, submit.tenant, time.time())
        return None

    def _abort(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._engine.abort(request_id)
            self._origins.pop(request_id, None)

    def _abort_connection(self, connection: str) -> None:
        self._abort([request_id for request_id, origin in self._origins.items() if origin.connection == connection])

    def _describe(self) -> dict[str, Any]:
        engine = self._engine
        return {"role": "target", **self._identity, **asdict(engine.info), **engine.stats(), **self._learning.status()}
