"""Outrider's decoding engine. The names in `__all__` are its public surface; submodules are internal."""

from typing import TYPE_CHECKING, Any

from outrider.errors import RequestError, StartupError
from outrider.params import SamplingParams

if TYPE_CHECKING:
    from outrider.engine import Engine

__all__ = ["Engine", "RequestError", "SamplingParams", "StartupError"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which the command line should not pay.
    if name == "Engine":
        from outrider.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
