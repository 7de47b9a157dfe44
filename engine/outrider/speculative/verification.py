"""The target's half of a step: one forward pass over every request's tree, then the acceptance rule for each."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.core.batch import SequenceInput
from outrider.core.scheduler import ScheduledRequest
from outrider.errors import RequestError, first_line
from outrider.outputs import Output
from outrider.runner.base import ModelRunner
from outrider.sampling.sampler import Row
from outrider.sampling.verify import verify
from outrider.tree import ROOT, TokenTree

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Verified:
    """What the target's forward pass gave one request. The request itself is unchanged until this is committed."""

    scheduled: ScheduledRequest
    sequence: SequenceInput
    tree: TokenTree
    prompt_logits: Sequence[Row]  # for the prompt's logprobs, if those were asked for
    logits: Sequence[Row]  # after the last committed token, then after each node; none in the middle of a prefill
    path: list[int] = field(default_factory=list)  # the accepted nodes
    tokens: list[int] = field(default_factory=list)  # theirs, and then the target's own next token
    failure: Output | None = None

    @property
    def path_logits(self) -> list[Row]:
        """The row that each of `tokens` was drawn from."""
        return [self.logits[node - ROOT] for node in (ROOT, *self.path)]


def verify_batch(
    runner: ModelRunner, scheduled: Sequence[ScheduledRequest], trees: Sequence[TokenTree]
) -> list[Verified]:
    sequences = [_build_input(item, tree) for item, tree in zip(scheduled, trees, strict=True)]
    results = []
    for item, sequence, tree, rows in zip(scheduled, sequences, trees, runner.execute(sequences), strict=True):
        request, result = item.request, Verified(item, sequence, tree, rows[: item.num_scored], rows[item.num_scored :])
        results.append(result)
        if item.emits:
            try:
                result.path, token = verify(
                    tree, result.logits, request.tokens, request.sampler, request.speculation.verifier
                )
                result.tokens = [*(tree.tokens[node] for node in result.path), token]
            except Exception as error:
                result.failure = describe_failure(request.id, error)
    return results


def describe_failure(request_id: str, error: Exception) -> Output:
    """One request's error, such as logits that are not finite, must not end the others in its batch."""
    if isinstance(error, RequestError):
        return Output(request_id, error=str(error), error_param=error.param)
    logger.error("request %s failed", request_id, exc_info=error)
    return Output(request_id, error=first_line(error))


def _build_input(item: ScheduledRequest, tree: TokenTree) -> SequenceInput:
    request, table = item.request, item.request.table
    tokens = request.tokens[table.num_computed : table.num_computed + item.num_tokens] + tree.tokens
    num_logits = item.num_scored + item.emits + len(tree)
    return SequenceInput(
        tokens, table.num_computed, table.blocks, num_logits, tree.parents, request.sampling_metadata(tree)
    )
