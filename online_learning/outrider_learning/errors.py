"""What can go wrong in learning. None of it may stop serving. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class LearningError(Exception):
    pass


class Unavailable(LearningError):
    """A database, a broker or a store cannot be used just now."""


class StoreAbsent(Unavailable):
    """A store that has been used is not in its place, which is not the same as its being empty."""


class Conflict(LearningError):
    """The change is not allowed in the present state."""


class NotFound(LearningError):
    pass


class BadCheckpoint(LearningError):
    """Its files are missing, damaged, or made for another model."""


class BadRecord(LearningError):
    pass


class Faults:
    """Lets work on several places go on when one of them fails."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}  # in order, and each once

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except (LearningError, OSError) as error:
            self.messages[str(error)] = None

    def extend(self, other: "Faults") -> None:
        self.messages |= other.messages

    def raise_if_any(self, preface: str = "") -> None:
        if self.messages:
            raise Unavailable(preface + "; ".join(self.messages))
