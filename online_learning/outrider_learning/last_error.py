"""A background loop's latest error: logged when it changes, and shown in the status until the loop works again."""

import logging
from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outrider.errors import first_line
from outrider_learning.errors import LearningError

logger = logging.getLogger(__name__)

RESTART_DELAY_S = 1.0


class LastError:
    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.message: str | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except (CancelledError, GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            self.report(error)
        else:
            self.clear()

    def report(self, error: BaseException) -> None:
        previous, self.message = self.message, first_line(error)
        if self.message != previous:
            is_bug = not isinstance(error, LearningError | OSError)
            _warn(f"{self._activity} has stopped: {self.message}", error if is_bug else None)

    def clear(self) -> None:
        previous, self.message = self.message, None
        if previous:
            _warn(f"{self._activity} works again", None)


def first_error(*errors: str | None) -> str | None:
    return next(filter(None, errors), None)


def _warn(message: str, error: BaseException | None) -> None:
    with suppress(Exception):  # the log may be on the disk that has failed
        logger.warning("%s", message, exc_info=error)
