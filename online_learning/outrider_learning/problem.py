"""A background loop's latest error: logged when it changes, and shown in the status until it passes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from outrider.errors import first_line
from outrider_learning.errors import LearningError

logger = logging.getLogger(__name__)


class Problem:
    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.message: str | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if first_line(error) != self.message:
                is_bug = not isinstance(error, LearningError)
                logger.warning("%s has stopped: %s", self._activity, first_line(error), exc_info=is_bug)
            self.message = first_line(error)
        else:
            if self.message:
                logger.warning("%s works again", self._activity)
            self.message = None
