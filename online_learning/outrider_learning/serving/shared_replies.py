"""Decides which of the replay buffer's replies enter a target's memory of replies, and adds them."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from outrider.speculative.drafters.ngram_index import MEMORY_TOKENS, remembered_span
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.last_error import LastError, first_error
from outrider_learning.log.record import Record
from outrider_learning.storage.replay_feed import Cursor, Reply, ReplyBatch, weigh

if TYPE_CHECKING:
    from outrider.engine import Engine

_PIECE_TOKENS = 1024  # that are indexed between two steps; a longer reply is a piece by itself
_NO_TRAINER = "no trainer answers"


class SharedReplies:
    """`note_own` and `add` run on the engine's thread, and only they change what is known to be in the memory."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self.cursor = Cursor()
        self.last_error = LastError("loading logged replies")
        self._trainer_error: str | None = None
        self._held: OrderedDict[str, tuple[float, int]] = OrderedDict()  # by record id: when created, and the weight
        self._weight = 0
        self._num_loaded = self._num_loaded_tokens = self._num_refused = 0

    def status(self) -> dict[str, Any]:
        return {
            "loaded": self._num_loaded,
            "loaded_tokens": self._num_loaded_tokens,
            "refused": self._num_refused,
            "error": first_error(self.last_error.message, self._trainer_error),
        }

    def note_own(self, record: Record) -> None:
        """The engine has remembered this reply itself. Call it before the record is logged."""
        start = record.trace.num_prompt_tokens
        self._hold(record.id, record.created, weigh(len(record.trace.tokens[start : remembered_span(start).stop])))

    def choose(self, answers: Sequence[ReplyBatch]) -> ReplyBatch | None:
        """Returns the batch of the buffer that it follows. If that trainer has not answered, it takes another's."""
        usable = [batch for batch in answers if not batch.error]
        self._trainer_error = None if usable else first_error(*(batch.error for batch in answers), _NO_TRAINER)
        if not self._deployment.is_known:  # nor are its purges, then
            self._trainer_error = "the deployment's record has not been read"
            return None
        return max(usable, key=lambda batch: batch.cursor.buffer == self.cursor.buffer, default=None)

    def split_new(self, replies: Sequence[Reply]) -> Iterator[list[Reply]]:
        """Yields the replies that the memory lacks, in pieces.

        A full memory takes none that are older than all it has, as are those of a buffer that refills from Kafka.
        """
        is_full = bool(replies) and self._weight >= MEMORY_TOKENS
        oldest = min(list(self._held.values()))[0] if is_full else -math.inf  # a copy, since the engine may add to it
        piece: list[Reply] = []
        weight = 0
        for reply in [reply for reply in replies if reply.id not in self._held and reply.created >= oldest]:
            if piece and weight + reply.weight > _PIECE_TOKENS:
                yield piece
                piece, weight = [], 0
            piece.append(reply)
            weight += reply.weight
        if piece:
            yield piece

    def add(self, engine: "Engine", replies: Sequence[Reply]) -> None:
        """A purge enters the deployment's record first, and then makes the engine forget, on this same thread.

        So a purged reply is either refused here or forgotten later, however long it was on its way.
        """
        known, oldest = self._deployment.record, time.time() - self._deployment.storage.retention_seconds
        for reply in replies:
            tokens = reply.tokens
            is_barred = reply.created <= oldest or known.is_purged(reply.tenant, reply.created)
            if is_barred or max(tokens) >= engine.info.vocab_size:
                self._num_refused += 1
                continue
            engine.add_reply(reply.tenant, reply.salt_digest, tokens, reply.num_prompt_tokens, reply.created)
            self._hold(reply.id, reply.created, reply.weight)
            self._num_loaded += 1
            self._num_loaded_tokens += len(tokens) - reply.num_prompt_tokens

    def _hold(self, record_id: str, created: float, weight: int) -> None:
        self._held[record_id] = created, weight
        self._weight += weight
        while self._weight - next(iter(self._held.values()))[1] >= MEMORY_TOKENS:
            self._weight -= self._held.popitem(last=False)[1][1]
