"""The producer and consumer ends of the query log. Both may raise Unavailable, and can be used again after that."""

from collections.abc import Sequence
from typing import Protocol

from outrider_learning.log.record import Record

MAX_RECORD_BYTES = 1_000_000  # under Kafka's default limit; about 14,000 generated tokens
MAX_BATCH = 256


class Sink(Protocol):
    def append(self, records: Sequence[Record]) -> int:
        """Stores the records durably. Returns the number of unread records that were evicted to make room."""

    def close(self) -> None: ...


class Source(Protocol):
    def read(self) -> list[bytes]:
        """Returns the next records, or none after a short wait. It returns the same ones until they are committed."""

    def commit(self) -> None:
        """Marks the last `read` as consumed."""

    def lag(self) -> int:
        """Returns the number of records that are not consumed yet."""

    def close(self) -> None: ...
