"""A stand-in for the engine that emits at a GPU's pace. Importing this module makes every target replica use it."""

import time
from typing import TYPE_CHECKING, Any

from outrider.outputs import Output
from outrider_services.workers.target import TargetWorker

if TYPE_CHECKING:
    from outrider.engine import Engine

STEP_S, TOKENS_A_STEP = 0.007, 3


class PacedEngine:
    """Its replies never end. An output's text is its step's time in microseconds, which tells a client its lag."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine  # for all that is not a request
        self._running: dict[str, None] = {}
        self._due = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    @property
    def has_work(self) -> bool:
        return bool(self._running)

    def add_request(self, *_: Any, request_id: str, **__: Any) -> None:
        self._running[request_id] = None

    def abort(self, request_id: str) -> None:
        self._running.pop(request_id, None)

    def step(self) -> list[Output]:
        self._due = max(self._due + STEP_S, time.monotonic())
        time.sleep(max(0, self._due - time.monotonic()))
        text = f" {time.monotonic_ns() // 1000}"
        return [Output(request_id, text, [1] * TOKENS_A_STEP) for request_id in self._running]


def _load(worker: TargetWorker) -> None:
    worker._engine = PacedEngine(worker._build_engine())


TargetWorker._load = _load
