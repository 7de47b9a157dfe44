"""Captures a drafter's graphs while the engine serves."""

import logging

from outrider.errors import StartupError
from outrider.kernels.backend import Backend, CompiledForward

logger = logging.getLogger(__name__)


def capture_or_warn(backend: Backend, forward: CompiledForward) -> None:
    """A failure is final. The pass then runs without graphs, and the controller finds out what that costs."""
    try:
        backend.capture(forward)
    except StartupError as error:
        logger.warning("a drafter runs slowly, because %s", error)
