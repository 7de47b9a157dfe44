"""What crosses between a gateway and a target, whatever carries it."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from outrider.outputs import EngineInfo, Output
from outrider.params import SamplingParams


@dataclass(frozen=True)
class Prompt:
    request_id: str
    token_ids: list[int]
    params: SamplingParams


@dataclass(frozen=True)
class Submit:
    """The prompts of one HTTP request. The target takes all of them or none."""

    prompts: Sequence[Prompt]
    tenant: str
    is_logged: bool  # whether this tenant's requests feed the shared draft


@dataclass(frozen=True)
class Abort:
    request_ids: Sequence[str]


@dataclass(frozen=True)
class Refusal:
    """Answers a Submit in place of any Output."""

    request_id: str
    status: int
    message: str
    param: str | None = None
    code: str | None = None


Command = Submit | Abort
Updates = list[Output | Refusal]


class TargetLink(Protocol):
    def listen(self, connection: str) -> AsyncIterator[EngineInfo | Updates]:
        """Opens a connection: first the engine's facts, then one message a step for all of its requests.

        Closing it aborts those requests.
        """

    async def send(self, connection: str, commands: Sequence[Command]) -> None:
        """Queues commands, in order, without waiting for the step in progress."""

    async def status(self) -> dict[str, Any]:
        """The target's entry among the replicas of /admin/status."""
