"""Learning's errors. None of them may stop serving, and each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class LearningError(Exception):
    pass


class Unavailable(LearningError):
    """A database, a broker or a store cannot be used just now."""


class StoreAbsent(Unavailable):
    """A checkpoint store that was used before is missing or not mounted. It must not be treated as empty."""


class Conflict(LearningError):
    """The change is not allowed in the present state."""


class NotFound(LearningError):
    pass


class BadCheckpoint(LearningError):
    """A checkpoint's files are missing, damaged, or made for another model."""


class BadRecord(LearningError):
    pass


class ErrorCollector:
    """Collects errors, so that work on several databases or stores goes on when one of them fails."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}  # used as an ordered set

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except (LearningError, OSError) as error:
            self.messages[str(error)] = None

    def extend(self, other: "ErrorCollector") -> None:
        self.messages |= other.messages

    def raise_if_any(self, prefix: str = "") -> None:
        if self.messages:
            raise Unavailable(prefix + "; ".join(self.messages))
