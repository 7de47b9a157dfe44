"""/admin/gain: what learning has gained and cost. The trainer measures it, and leaves the result in the registry."""

from typing import Any

from fastapi import APIRouter, Request

from outrider_learning.errors import Conflict
from outrider_learning.registry.gain import Gain
from outrider_learning.registry.state import State
from outrider_services.gateway.admin.schemas import GainBody
from outrider_services.gateway.admin.state import LearningState
from outrider_services.gateway.http.request_body import read_body

_UNMEASURED = dict.fromkeys(Gain.model_fields) | {"prompts": 0, "tokens": 0, "domains": {}}


class GainRoutes:
    def __init__(self, state: LearningState, why_off: str | None) -> None:
        """`why_off` is the reason that this server does not train, or None if it does."""
        self._state = state
        self._why_off = why_off

    def add_to(self, router: APIRouter) -> None:
        router.get("/gain")(self._show_gain)
        router.post("/gain")(self._ask_for_measurement)

    def describe(self, state: State) -> dict[str, Any]:
        """Returns the routes' answer without its history."""
        return (state.gains[-1].model_dump() if state.gains else _UNMEASURED) | {
            "current": state.gain_is_current,
            "measuring": state.gain_is_wanted,
            "error": state.gain_error,
            "reason": self._why_not_current(state),
            "training": state.training_cost.model_dump(),
        }

    async def _show_gain(self) -> dict[str, Any]:
        return self._describe_with_history(await self._state.read())

    async def _ask_for_measurement(self, request: Request) -> dict[str, Any]:
        def ask(state: State) -> State:
            if refusal := self._why_not_measurable(state):
                raise Conflict(refusal)
            state.gain_is_wanted, state.gain_error = True, None
            return state

        await read_body(request, GainBody.parse, may_be_empty=True)
        return self._describe_with_history(await self._state.update(ask))

    def _describe_with_history(self, state: State) -> dict[str, Any]:
        return self.describe(state) | {"history": [gain.model_dump(exclude={"domains"}) for gain in state.gains]}

    def _why_not_measurable(self, state: State) -> str | None:
        if self._why_off:
            return f"this server has no trainer to measure the gain: {self._why_off}"
        return "learning is paused, so nothing is measured (see outrider train --resume)" if state.paused else None

    def _why_not_current(self, state: State) -> str | None:
        if state.gain_is_current:
            return None
        plain = "other drafts serve now than were measured" if state.gains else "nothing has been measured yet"
        return self._why_not_measurable(state) or state.gain_error or plain
