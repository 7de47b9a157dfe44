"""Distils the target into a draft model, in one epoch over logged requests."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, PreTrainedConfig

from outrider.kernels.select import is_fast_at_bf16
from outrider.model_files.gguf.model import is_gguf
from outrider.model_files.layout import CONFIG, QUANTIZATION_KEYS, SINGLE_FILE, read_stated_config, without_file_names
from outrider.models.checkpoint import Checkpoint
from outrider.models.config_reader import read_hf_config
from outrider.models.decoder import OUTPUT_LAYER
from outrider.trace import Trace, Verdict
from outrider_learning.config import Loss
from outrider_learning.training.loop import train_loop
from outrider_learning.training.losses import divergence, draft_buckets, target_buckets, teacher_temperature

MAX_REQUEST_TOKENS = 1024  # which bounds the activations' memory
_BATCH_TOKENS = 512  # on a few hundred requests, more steps gain more than larger ones
_REJECTED_WEIGHT = 2.0
_LOGIT_ROWS_MULTIPLE = 64


class Student:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._device = device
        AttentionInterface.register("outrider_packed", _attend_within_requests)
        config = read_hf_config(checkpoint.folder)
        for key in QUANTIZATION_KEYS:  # it trains the dequantized weights
            vars(config).pop(key, None)
        family: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        # It starts from the tensors that serve, and so never looks for files by rules of its own.
        self._model = family.from_pretrained(
            None,
            config=config,
            state_dict=checkpoint.read_all(),
            dtype=torch.float32,
            attn_implementation="outrider_packed",
        )
        self._model.to(device)
        # A few hundred requests touch few rows of the embedding, and it is a fifth of a small model.
        self._model.get_input_embeddings().requires_grad_(False)

    def train(
        self, traces: Sequence[Trace], loss: Loss, learning_rate: float, on_progress: Callable[[float], None]
    ) -> float:
        """Returns the mean loss of the last quarter of the steps."""
        batches = _pack(random.sample(traces, len(traces)))
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        return train_loop(
            parameters, (self._loss(batch, loss) for batch in batches), len(batches), learning_rate, on_progress
        )

    def save(self, folder: Path) -> None:
        """Writes one weights file, with the dtype and the config of the checkpoint that it started from."""
        weights = {
            key: tensor.to("cpu", self._checkpoint.dtype, copy=True).contiguous()
            for key, tensor in self._model.state_dict().items()
            if key != OUTPUT_LAYER or not self._checkpoint.shares_embedding
        }
        save_file(weights, folder / SINGLE_FILE, {"format": "pt"})
        source = self._checkpoint.folder
        config = read_stated_config(source) if is_gguf(source) else PreTrainedConfig.get_config_dict(source)[0]
        for key in ("_commit_hash", *QUANTIZATION_KEYS):
            config.pop(key, None)
        (folder / CONFIG).write_text(json.dumps(without_file_names(config), indent=2))

    def _loss(self, batch: Sequence[Trace], loss: Loss) -> Tensor:
        def joined(arrays: Iterator[Any], dtype: torch.dtype) -> Tensor:
            return torch.tensor(np.concatenate(list(arrays)), dtype=dtype, device=self._device)

        # A reply's last token is only ever predicted. Position i predicts token i + 1.
        lengths = [len(trace.tokens) - 1 for trace in batch]
        rows = (np.arange(end - len(trace.verdicts), end) for trace, end in zip(batch, np.cumsum(lengths), strict=True))
        logit_rows = joined(rows, torch.long)
        # Shapes repeat, because each new one leaves a compiled kernel behind and a hole in the heap.
        lengths.append(_BATCH_TOKENS - sum(lengths) % _BATCH_TOKENS)
        tokens = pad(joined((trace.tokens[:-1] for trace in batch), torch.long), (0, lengths[-1]))
        tokens[tokens >= self._checkpoint.config.vocab_size] = 0
        with torch.autocast(self._device.type, torch.bfloat16, enabled=is_fast_at_bf16(self._device)):
            logits = self._model(
                input_ids=tokens[None],
                position_ids=joined(map(np.arange, lengths), torch.long)[None],
                logits_to_keep=pad(logit_rows, (0, -len(logit_rows) % _LOGIT_ROWS_MULTIPLE)),
                use_cache=False,
                request_lengths=lengths,
            ).logits[0, : len(logit_rows)]
        temperatures = (np.full(len(trace.verdicts), teacher_temperature(trace)) for trace in batch)
        target = target_buckets(
            joined((trace.top_logprobs for trace in batch), torch.float32), joined(temperatures, torch.float32)
        )
        draft = draft_buckets(logits, joined((trace.top_ids for trace in batch), torch.long))
        weights = joined(
            (np.where(trace.verdicts == Verdict.REJECTED, _REJECTED_WEIGHT, 1) for trace in batch), torch.float32
        )
        return (divergence(loss, target, draft) * weights).sum() / weights.sum()


def _pack(traces: Sequence[Trace]) -> list[list[Trace]]:
    """Each request goes into the first batch that has room for it, so little is left to pad."""
    batches: list[list[Trace]] = []
    rooms: list[int] = []
    for trace in traces:
        index = next((index for index, room in enumerate(rooms) if room >= len(trace.tokens)), len(rooms))
        if index == len(rooms):
            batches.append([])
            rooms.append(_BATCH_TOKENS if len(trace.tokens) <= _BATCH_TOKENS else MAX_REQUEST_TOKENS)
        batches[index].append(trace)
        rooms[index] -= len(trace.tokens)
    return batches


def _attend_within_requests(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, request_lengths: list[int], **options: Any
) -> tuple[Tensor, None]:
    """Requests lie end to end. A mask over all of them would cost the square of the whole batch."""
    # In bf16, a CPU compiles and keeps a kernel for every new length: 20 MB a step, and no faster.
    dtype = torch.float32 if query.is_cpu else value.dtype
    pieces = (torch.split(part.to(dtype), request_lengths, dim=2) for part in (query, key, value))
    outputs = []
    for queries, keys, values in zip(*pieces, strict=True):
        length, window = queries.shape[2], options.get("sliding_window")
        band = None
        if window and window < length:
            band = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        with torch.autocast(query.device.type, enabled=False):
            outputs.append(
                scaled_dot_product_attention(
                    queries, keys, values, band, is_causal=band is None, scale=options["scaling"], enable_gqa=True
                )
            )
    return torch.cat(outputs, dim=2).transpose(1, 2), None
