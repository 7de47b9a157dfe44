"""Distils the target into a draft model, on logged requests."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from outrider.kernels.select import is_fast_at_bf16
from outrider.model_files.layout import CONFIG, SINGLE_FILE
from outrider.models.checkpoint import Checkpoint
from outrider.trace import Trace
from outrider_learning.config import Loss
from outrider_learning.training.causal_model import load_causal_model, state_causal_config
from outrider_learning.training.loop import train_loop
from outrider_learning.training.losses import divergence, draft_buckets, target_buckets, teacher_temperature
from outrider_learning.training.memory import MAX_REQUEST_TOKENS
from outrider_learning.training.packed_attention import Packing, attend_within_requests, can_pack

BATCH_TOKENS = 192  # with gradients; on a few hundred requests, more steps gain more than larger ones
_BATCH_PROMPT_TOKENS = 2048
_MAX_REPEATED_TOKENS = 1 << 17  # of replies; with more than these, a job's time is better spent on one epoch


class Student:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, *, checkpoints: bool = False) -> None:
        """With `checkpoints`, it takes less memory and more time."""
        self._checkpoint = checkpoint
        self._device = device
        AttentionInterface.register("outrider_packed", attend_within_requests)
        self._is_packed = can_pack(checkpoint.config)
        self._model = load_causal_model(checkpoint, "outrider_packed" if self._is_packed else "eager")
        self._model.to(device)
        if checkpoints:
            self._model.train().activation_checkpointing_enable({"use_reentrant": False})
        # A few hundred requests touch few rows of an embedding, and it is a fifth of a small model.
        for module in self._model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.requires_grad_(False)

    def train(
        self, traces: Sequence[Trace], loss: Loss, learning_rate: float, on_progress: Callable[[float], None]
    ) -> float:
        """Returns the mean loss of the last quarter of the steps."""
        room = _BATCH_PROMPT_TOKENS if self._is_packed else MAX_REQUEST_TOKENS
        epochs = (random.sample(traces, len(traces)) for _ in range(count_epochs(traces)))
        batches = [batch for shuffled in epochs for batch in _pack(shuffled, room)]
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        return train_loop(
            parameters, (self._loss(batch, loss) for batch in batches), len(batches), learning_rate, on_progress
        )

    def save(self, folder: Path) -> None:
        """Writes one weights file, with the dtype and the config of the checkpoint that it started from."""
        output_layer, is_tied = self._model.get_output_embeddings().weight, self._checkpoint.shares_embedding
        tensors = self._model.state_dict(keep_vars=True)
        copies = [key for key, tensor in tensors.items() if is_tied and tensor is output_layer][1:]
        weights = {
            key: tensor.detach().to("cpu", self._checkpoint.dtype, copy=True).contiguous()
            for key, tensor in tensors.items()
            if key not in copies
        }
        save_file(weights, folder / SINGLE_FILE, {"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(state_causal_config(self._checkpoint)))

    def compute_logits(self, batch: Sequence[Trace]) -> Tensor:
        """Position i predicts token i + 1. So a prompt's last token has logits, and a reply's last has none."""
        return self._run_packed(batch) if self._is_packed else torch.cat([*map(self._run_alone, batch)])

    def _loss(self, batch: Sequence[Trace], loss: Loss) -> Tensor:
        temperatures = (np.full(len(trace.verdicts), teacher_temperature(trace)) for trace in batch)
        target = target_buckets(
            self._join((trace.top_logprobs for trace in batch), torch.float32), self._join(temperatures, torch.float32)
        )
        draft = draft_buckets(self.compute_logits(batch), self._join(trace.top_ids for trace in batch))
        return divergence(loss, target, draft).mean()

    def _run_alone(self, trace: Trace) -> Tensor:
        """With the model's own attention, and with gradients through the prompt."""
        with self._autocast():
            tokens = self._read_tokens([trace.tokens[:-1]])
            logits: Tensor = self._model(
                input_ids=tokens[None], logits_to_keep=len(trace.verdicts), use_cache=False
            ).logits
        return logits[0, -len(trace.verdicts) :]

    def _run_packed(self, batch: Sequence[Trace]) -> Tensor:
        with torch.no_grad():
            prompts, _ = self._forward(batch, [range(trace.num_prompt_tokens - 1) for trace in batch], None)
        spans = [range(trace.num_prompt_tokens - 1, len(trace.tokens) - 1) for trace in batch]
        return self._forward(batch, spans, prompts)[1]

    def _forward(
        self, batch: Sequence[Trace], spans: Sequence[range], earlier: Packing | None
    ) -> tuple[Packing, Tensor]:
        """Runs a span of each request, which follows on from an `earlier` pass. Only then does it return logits."""
        # Shapes repeat, because each new one leaves a hole in the heap, and in bf16 a compiled kernel too.
        multiple, num_tokens = 64 if is_fast_at_bf16(self._device) else 8, sum(map(len, spans))
        padding = range(-num_tokens % multiple if num_tokens else multiple)
        packing = Packing(list(map(len, (*spans, padding))), earlier)
        own = (trace.tokens[span.start : span.stop] for trace, span in zip(batch, spans, strict=True))
        tokens = pad(self._read_tokens(own), (0, len(padding)))
        with self._autocast():
            output = self._model(
                input_ids=tokens[None],
                position_ids=self._join(np.arange(span.start, span.stop) for span in (*spans, padding))[None],
                logits_to_keep=0 if earlier else 1,  # 0 keeps all
                use_cache=False,
                packing=packing,
            )
        return packing, output.logits[0, :num_tokens]

    def _autocast(self) -> torch.autocast:
        """Its cache would hand a second pass weights that were converted without gradients."""
        return torch.autocast(
            self._device.type, torch.bfloat16, enabled=is_fast_at_bf16(self._device), cache_enabled=False
        )

    def _read_tokens(self, arrays: Iterable[Any]) -> Tensor:
        tokens = self._join(arrays)
        return tokens * (tokens < self._checkpoint.config.vocab_size)

    def _join(self, arrays: Iterable[Any], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(np.concatenate(list(arrays)), dtype=dtype, device=self._device)


def count_epochs(traces: Sequence[Trace]) -> int:
    return 2 if sum(len(trace.verdicts) for trace in traces) <= _MAX_REPEATED_TOKENS else 1


def _pack(traces: Sequence[Trace], max_prompt_tokens: int) -> list[list[Trace]]:
    """Each request goes into the first batch that has room for it, so little is left to pad."""
    batches: list[list[Trace]] = []
    rooms = np.tile((BATCH_TOKENS, max_prompt_tokens), (len(traces), 1))
    for trace in traces:
        sizes = len(trace.verdicts), trace.num_prompt_tokens
        index = int(np.append((rooms[: len(batches)] >= sizes).all(1), True).argmax())
        if index == len(batches):
            batches.append([])
        batches[index].append(trace)
        rooms[index] -= sizes
    return batches
