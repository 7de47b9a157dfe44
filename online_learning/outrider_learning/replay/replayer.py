"""Replays held-out requests one at a time under `auto`, and returns the time that each would take to decode.

The drafters really run, and the controller really decides. Only the target's tokens come from the log, and the times
from the cost curves, so the result has no timing noise.
"""

import zlib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from outrider.core.batch import BatchShape
from outrider.core.scope import name_scope
from outrider.names import split_lineage
from outrider.params import SamplingParams
from outrider_learning.costs import TARGET, Costs
from outrider_learning.errors import LearningError
from outrider_learning.log.record import Record
from outrider_learning.replay.server import ReplayedDrafter, ReplayServer, open_server
from outrider_learning.speed_ratio import Work
from outrider_learning.storage.hidden_states import keep_reply

_MAX_REPLY_TOKENS = 256  # which bounds a replay's own time
_ROOM_AFTER_END = 64  # a reply that stopped by itself had a limit some way off, which the log does not keep


class Weights(NamedTuple):
    version: str
    folder: Path
    tenants: Collection[str]  # whose requests it has learned


@dataclass(frozen=True)
class Arm:
    """One setting of the server."""

    weights: Mapping[str, Weights] = field(default_factory=dict)  # by lineage; any other serves its base
    remembers: bool = True  # whether `lookup` has the earlier replies
    drafts: bool = True  # if not, `lookup` is the only drafter


class Replayed(NamedTuple):
    """One request, after its first token."""

    tokens: int
    seconds: float
    steps: int

    @property
    def work(self) -> Work:
        return Work(self.tokens, self.seconds)


class Replayer:
    def __init__(
        self,
        drafter: ReplayedDrafter,
        costs: Costs,
        memory: Sequence[Record],
        on_request: Callable[[], None] = lambda: None,
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        """`memory` has the logged replies. A request is replayed with only those that arrived before it.

        `end_tokens` are the live engine's, which may be more than the model's config lists.
        """
        self._drafter = drafter
        self._end_tokens = end_tokens | drafter.target.end_tokens
        self._costs = costs
        self._memory = sorted(memory, key=lambda record: record.created)
        self._on_request = on_request
        self._results: dict[object, list[Replayed]] = {}

    def replay(self, arm: Arm, records: Sequence[Record]) -> list[Replayed]:
        """Returns a result for each record. An arm that has been replayed on the same records is not run again."""
        versions = frozenset((lineage, weights.version) for lineage, weights in arm.weights.items())
        key = versions, arm.remembers, arm.drafts, tuple(record.id for record in records)
        if key not in self._results:
            self._results[key] = self._run(arm, [_cut(record) for record in records])
        return self._results[key]

    def replay_plain(self, records: Sequence[Record]) -> list[Replayed]:
        """Returns the same without speculation, where each token takes a step."""
        cost, results = self._costs.model(TARGET), []
        for trace in (_cut(record).trace for record in records):
            contexts = range(trace.num_prompt_tokens, len(trace.tokens) - 1)
            seconds = sum(cost.predict(BatchShape(1, context, context)) for context in contexts)
            results.append(Replayed(len(contexts), seconds + self._costs.host_seconds * len(contexts), len(contexts)))
        return results

    def _run(self, arm: Arm, records: Sequence[Record]) -> list[Replayed]:
        earlier = deque(self._memory if arm.remembers else ())
        results = {}
        with self._open_server(arm, records) as server:
            engine = server.engine
            for lineage, (version, folder, tenants) in arm.weights.items():
                engine.swap_draft(engine.load_draft(folder, version, lineage=lineage, tenants=tenants))
            for record in sorted(records, key=lambda record: record.created):
                while earlier and earlier[0].created < record.created:
                    reply = earlier.popleft()
                    scope = name_scope(reply.tenant, _name_salt(reply))
                    server.lookup.add_reply(scope, reply.trace.tokens.tolist(), reply.trace.num_prompt_tokens)
                results[record.id] = self._serve(server, record)
                if error := engine.stats()["error"]:  # it is kept for only 256 steps
                    raise LearningError(f"the replay failed: {error}")
                self._on_request()
        return [results[record.id] for record in records]

    def _open_server(self, arm: Arm, records: Sequence[Record]) -> AbstractContextManager[ReplayServer]:
        traces = [record.trace for record in records]
        max_length = max(len(trace.tokens) for trace in traces) + _ROOM_AFTER_END
        # The target's embedding may be longer than a draft model's.
        highest = max(int(array.max()) for trace in traces for array in (trace.tokens, trace.top_ids))
        if arm.remembers:
            highest = max([highest, *(int(record.trace.tokens.max()) for record in self._memory)])
        vocab_size = max(self._drafter.target.vocab_size, highest + 1)
        num_domains = sum(bool(split_lineage(lineage)[1]) for lineage in arm.weights)
        return open_server(self._drafter, self._costs, max_length, vocab_size, num_domains if arm.drafts else None)

    def _serve(self, server: ReplayServer, record: Record) -> Replayed:
        (engine, playback, _), trace = server, record.trace
        prompt, reply = (
            trace.tokens[: trace.num_prompt_tokens].tolist(),
            trace.tokens[trace.num_prompt_tokens :].tolist(),
        )
        has_stopped = reply[-1] in self._end_tokens and reply.count(reply[-1]) == 1
        params = SamplingParams(
            max_tokens=len(reply) + _ROOM_AFTER_END * has_stopped,
            temperature=0,
            stop_token_ids=reply[-1:] if has_stopped else [],
            cache_salt=_name_salt(record),
        )
        playback.play(trace, zlib.crc32(record.prompt_digest))
        engine.add_request(prompt, params, tenant=record.tenant, domain=trace.domain)
        engine.step()
        first_token_at, num_steps = playback.now, 0
        while engine.has_work:
            playback.begin_step()
            if error := engine.step()[0].error:
                raise LearningError(f"the replay failed: {error}")
            num_steps += 1
        return Replayed(len(reply) - 1, playback.now - first_token_at, num_steps)


def _cut(record: Record) -> Record:
    trace = record.trace
    tokens = trace.tokens[: trace.num_prompt_tokens + _MAX_REPLY_TOKENS]
    return replace(record, trace=replace(keep_reply(trace, slice(_MAX_REPLY_TOKENS)), tokens=tokens))


def _name_salt(record: Record) -> str | None:
    """The records of a release that logged no salt count as one scope. Only totals leave a replay."""
    return record.trace.salt_digest.hex() if record.trace.salt_digest else None
