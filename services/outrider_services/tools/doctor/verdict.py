"""Whether to serve with a draft, and why."""

from dataclasses import dataclass
from typing import Literal

from outrider.speculative.profiler import is_busy
from outrider_services.tools.doctor.forecast import MAX_CLIENTS, SpeedUpForecast

_CLEAR_GAIN = 1.05  # a smaller one is within the forecast's error


@dataclass(frozen=True)
class Verdict:
    advice: Literal["use it", "no clear gain", "do not use it"]
    reason: str


def judge(forecast: SpeedUpForecast, waiting_share: float) -> Verdict:
    chain = forecast.best_chain
    reason = (
        f"its best chain, of {chain.length}, gives {chain.tokens:.2f} tokens in the time of "
        f"{chain.verifying + chain.drafting:.2f} plain steps ({chain.verifying:.2f} to verify, "
        f"{chain.drafting:.2f} to draft)"
    )
    if gains := forecast.speed_up >= _CLEAR_GAIN:
        clients = forecast.break_even_clients
        reason += f"; it pays below {clients} clients" if clients else f"; it still pays at {MAX_CLIENTS} clients"
    if is_busy(waiting_share):
        reason += (
            f". The machine was busy, and this process waited {waiting_share:.0%} of the time for a core, "
            "so the times are rough: run it again when the machine is idle"
        )
    return Verdict("use it" if gains else "no clear gain", reason)
