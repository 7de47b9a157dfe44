"""Scores a draft on logged requests, through the kernels and in the precision that would serve it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.core.block_manager import count_blocks
from outrider.kernels.backend import Backend
from outrider.kernels.host.sampling import widen
from outrider.models.checkpoint import Checkpoint
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import WeightFormat
from outrider.runner.model_runner import LocalModelRunner
from outrider.sampling.sampler import Logits, log_softmax
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.eagle import EagleRunner
from outrider.speculative.heads.loading import runner_type
from outrider.trace import Trace
from outrider_learning.replay.features import read_layer
from outrider_learning.storage.hidden_states import keep_reply


class DraftLogits(NamedTuple):
    """A draft's logits after each true prefix of a reply, and the trace cut to the tokens that they predict."""

    logits: Logits  # [len(trace.verdicts), vocab_size]
    trace: Trace


class Scores(NamedTuple):
    accepted: NDArray[np.float64]  # [requests]: how many tokens the draft's first choice is expected to get right
    lengths: list[int]


def score(predictions: Iterable[DraftLogits], on_request: Callable[[], None]) -> Scores:
    accepted, lengths = [], []
    for logits, trace in predictions:
        accepted.append(_count_accepted(logits, trace) if logits.size and np.isfinite(logits).all() else 0.0)
        lengths.append(len(trace.verdicts))
        on_request()
    return Scores(np.array(accepted), lengths)


def run_draft_model(
    checkpoint: Checkpoint, backend: Backend, quantization: WeightFormat | None, traces: Sequence[Trace]
) -> Iterator[DraftLogits]:
    longest = max(len(trace.tokens) for trace in traces)
    blocks = range(count_blocks(longest))
    runner = LocalModelRunner(checkpoint, backend, len(blocks), longest, quantization=quantization)
    for trace in traces:
        tokens = np.where(trace.tokens < checkpoint.config.vocab_size, trace.tokens, 0)[:-1].tolist()
        yield DraftLogits(np.asarray(runner.execute([SequenceInput(tokens, 0, blocks, len(trace.verdicts))])[0]), trace)


def run_draft_head(
    weights: HeadWeights,
    backend: Backend,
    quantization: WeightFormat | None,
    embedding: Tensor,
    traces: Sequence[Trace],
) -> Iterator[DraftLogits]:
    """The traces must have been cut to their hidden states. A head that has no weights yet gives no logits."""
    cut_traces = [keep_reply(trace, slice(1, None)) for trace in traces]  # the first token is the target's alone
    if weights.is_random:
        yield from (DraftLogits(np.empty(0, np.float32), trace) for trace in cut_traces)
        return
    head, blocks = weights.head, range(count_blocks(max(len(trace.tokens) for trace in traces)))
    target_cache, packed_embedding = (
        backend.create_cache([], len(blocks)),
        backend.create_packer().pack_embedding(LinearWeight.dense(embedding)),
    )
    aux_states = {layer: target_cache.allocate_hidden_states(head.target_width) for layer in head.aux_layers}
    runner = runner_type(head)(weights, backend, len(blocks), aux_states, packed_embedding, quantization)
    for trace in cut_traces:
        for layer, states in aux_states.items():
            states.tensor[: len(trace.tokens) - 1] = read_layer(trace, layer)
        slots, num_predicted = range(len(trace.tokens) - 2), len(trace.verdicts)
        if isinstance(runner, EagleRunner):
            sequences = [SequenceInput(trace.tokens[1:-1].tolist(), 0, blocks, num_predicted)]
            runner.fuse(backend.upload_batch(ForwardBatch.of(sequences)), backend.upload(np.array(slots)))
        else:
            sequences = [SequenceInput([slot], 0, [0], 1) for slot in slots[-num_predicted:]]
        own = np.concatenate(runner.execute(sequences, len(runner.vocabulary)))  # of parallel heads, the first
        yield DraftLogits(widen(own, backend.to_host(runner.vocabulary), head.model.vocab_size), trace)


def _count_accepted(logits: Logits, trace: Trace) -> float:
    if not trace.temperature:
        return float((logits.argmax(axis=1) == trace.top_ids[:, 0]).sum())
    # The overlap of the two distributions at the request's temperature, with the target's cut to its top tokens.
    overlap = 0.0
    for row, ids, logprobs in zip(logits, trace.top_ids, trace.top_logprobs, strict=True):
        known = ids < len(row)
        target = log_softmax(logprobs.astype(np.float32) / trace.temperature)[known]
        overlap += float(np.exp(np.minimum(target, log_softmax(row / trace.temperature)[ids[known]])).sum())
    return overlap
