"""The two ends of the query log. Both raise Unavailable, after which they may be used again."""

from collections.abc import Sequence
from typing import Protocol

from outrider_learning.log.record import Record

MAX_RECORD_BYTES = 1_000_000  # under Kafka's default limit; about 14,000 generated tokens
MAX_BATCH = 256


class Sink(Protocol):
    def append(self, records: Sequence[Record]) -> int:
        """Returns once they are durable, with the number of unread records that had to make room."""

    def close(self) -> None: ...


class Source(Protocol):
    def read(self) -> list[bytes]:
        """The next records, or none after a short wait. Until they are committed, each call returns them again."""

    def commit(self) -> None:
        """Marks the last `read` as consumed."""

    def lag(self) -> int:
        """How many records are not consumed yet."""

    def close(self) -> None: ...
