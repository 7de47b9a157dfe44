"""Samples on the device as sampling/sampler.py does on the host, so that only a few numbers a token come back."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.kernels.cuda import rowwise
from outrider.kernels.reference.kv_cache import upload
from outrider.sampling.sampler import Row, SampledRow, SamplingMetadata, as_rows, noise_keys

_PIECE = 2048
_ROWS_AT_ONCE = 128  # sorting a row of a large vocabulary takes 5 MB


def sample(logits: Tensor, batch: ForwardBatch) -> Sequence[Row]:
    """Takes [tokens that need logits, vocab_size]. Returns SampledRows, or logits for a sequence without metadata.

    It is the one place where the host waits for the device.
    """
    metadata = _metadata_by_row(batch.sequences)
    if not metadata and logits.is_cuda:
        torch.cuda.current_stream().synchronize()  # or the controller would charge this pass's time to the next
    if not any(metadata):
        return as_rows(logits.float().cpu().numpy())
    positions = np.array(batch.positions)[batch.logit_rows] + 1
    count = min(logits.shape[1], max(one.num_choices for one in metadata if one))
    num_top = min(logits.shape[1], max(one.num_top for one in metadata if one))
    tables = [
        _tabulate(logits[rows].float(), sequences, positions[rows], count, num_top) for rows, sequences in _group(batch)
    ]
    edges = np.cumsum([1, count, count, 1, num_top])
    flags, chosen, chances, logprobs, ids, tops = np.split(torch.cat(tables).cpu().numpy(), edges, 1)
    columns = flags[:, 0] > 0, chosen.astype(int), chances, logprobs[:, 0], ids.astype(int), tops
    sampled = [SampledRow(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
    if all(metadata):
        return sampled
    whole = upload(np.flatnonzero([sampling is None for sampling in metadata]), logits.device)
    rows = iter(logits[whole].float().cpu().numpy())
    return [row if sampling else next(rows) for row, sampling in zip(sampled, metadata, strict=True)]


def _metadata_by_row(sequences: Sequence[SequenceInput]) -> list[SamplingMetadata | None]:
    return [sequence.sampling for sequence in sequences for _ in range(sequence.num_logits)]


def _group(batch: ForwardBatch) -> Iterator[tuple[slice, list[SequenceInput]]]:
    start, end, sequences = 0, 0, []
    for sequence in batch.sequences:
        sequences.append(sequence)
        end += sequence.num_logits
        if end - start >= _ROWS_AT_ONCE or start < end == len(batch.logit_rows):
            yield slice(start, end), sequences
            start, sequences = end, []


def _tabulate(
    logits: Tensor, sequences: list[SequenceInput], positions: np.ndarray, count: int, num_top: int
) -> Tensor:
    """Returns each SampledRow's fields side by side: [rows, 2 + 2 * count + 2 * num_top]. Ids are exact in fp32."""
    device, (num_rows, width) = logits.device, logits.shape
    scores, metadata, first = logits.clone(), _metadata_by_row(sequences), 0
    for sequence in sequences:
        if sequence.sampling and sequence.num_logits:
            rows = slice(first, first + sequence.num_logits)
            _adjust(scores[rows], sequence.sampling, positions[rows])
        first += sequence.num_logits
    is_finite = scores.amax(1, keepdim=True).isfinite()
    _truncate(scores, metadata)
    options = [one.sampler.params if one else None for one in metadata]
    if any(temperatures := [0 if not params or params.is_greedy else params.temperature for params in options]):
        keys = noise_keys([one.sampler.seed if one else 0 for one in metadata], positions).view(np.int64)
        arguments = upload(keys, device), upload(np.array(temperatures, np.float32), device), width
        rowwise.add_noise[num_rows, triton.cdiv(width, _PIECE)](scores, *arguments, PIECE=_PIECE)

    best, choices = scores.topk(count)
    confidences = (best - scores.logsumexp(1, keepdim=True)).exp()
    top, top_ids = logits.topk(num_top)
    normaliser = logits.logsumexp(1, keepdim=True)
    parts = is_finite, choices, confidences, logits.gather(1, choices[:, :1]) - normaliser, top_ids, top - normaliser
    return torch.cat([part.float() for part in parts], 1)


def _adjust(scores: Tensor, sampling: SamplingMetadata, positions: np.ndarray) -> None:
    """As `Sampler._adjust`, in place, for the rows of one request."""
    sampler, params, device = sampling.sampler, sampling.sampler.params, scores.device
    if sampling.vocab_size is not None:
        scores[:, sampling.vocab_size :] = -torch.inf
    width = scores.shape[1]

    def known(tokens: Sequence[int]) -> Tensor:
        return upload(np.array([token for token in tokens if token < width], np.int64), device)

    def count(tokens: Sequence[int]) -> Tensor:
        indices = known(tokens)
        return torch.zeros(width, device=device).index_add_(0, indices, torch.ones(len(indices), device=device))

    if params.logit_bias:
        biases = np.array([bias for token, bias in params.logit_bias.items() if token < width], np.float32)
        scores[:, known(list(params.logit_bias))] += upload(biases, device)
    if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
        paths = [sampling.tree.tokens_to(node) for node in sampling.nodes]
        places = [row * width + token for row, path in enumerate(paths) for token in path if token < width]
        generated = count(sampling.tokens[sampler.num_prompt_tokens :]).repeat(len(scores), 1)
        generated.view(-1).index_add_(0, upload(np.array(places, np.int64), device), scores.new_ones(len(places)))
        if (penalty := params.repetition_penalty) != 1:
            seen = generated + count(sampling.tokens[: sampler.num_prompt_tokens]) > 0
            scores.copy_(torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores))
        scores -= (generated > 0) * params.presence_penalty + generated * params.frequency_penalty
    if (is_early := positions - sampler.num_prompt_tokens < params.min_tokens).any():
        scores.masked_fill_(upload(is_early, device)[:, None] & (count(list(sampler.end_tokens)) > 0), -torch.inf)


def _truncate(scores: Tensor, metadata: list[SamplingMetadata | None]) -> None:
    """As `Sampler._truncate`, in place."""
    width, rows, options = scores.shape[1], [], []
    for row, params in enumerate(one.sampler.params if one else None for one in metadata):
        if params and not params.is_greedy and (params.top_k > 0 or params.top_p < 1 or params.min_p):
            top_k = min(width, params.top_k) if params.top_k > 0 else width
            rows.append(row)
            options.append((params.temperature, top_k, params.top_p, params.min_p))
    if not rows:
        return
    indices = upload(np.array(rows), scores.device)
    temperature, top_k, top_p, min_p = upload(np.array(options, np.float32), scores.device).T[..., None]
    chosen = scores[indices]
    ranked = chosen.sort(descending=True).values
    floor = ranked.gather(1, top_k.long() - 1)
    totals = (((ranked - ranked[:, :1]) / temperature).exp() * (ranked >= floor)).cumsum(1)
    nucleus = ranked.gather(1, (totals < top_p * totals[:, -1:]).sum(1, keepdim=True).clamp(max=width - 1))
    floor = torch.where(top_p < 1, torch.maximum(floor, nucleus), floor)
    floor = torch.maximum(floor, ranked[:, :1] + temperature * min_p.log())
    scores[indices] = chosen.masked_fill(chosen < floor, -torch.inf)
