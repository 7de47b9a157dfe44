"""Distils the target into a draft model, on logged requests."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, PreTrainedConfig

from outrider.kernels.select import is_fast_at_bf16
from outrider.model_files.gguf.model import is_gguf
from outrider.model_files.layout import CONFIG, QUANTIZATION_KEYS, SINGLE_FILE, read_stated_config, without_file_names
from outrider.models.checkpoint import Checkpoint
from outrider.models.config_reader import read_hf_config
from outrider.models.decoder import OUTPUT_LAYER
from outrider.trace import Trace
from outrider_learning.config import Loss
from outrider_learning.training.loop import train_loop
from outrider_learning.training.losses import divergence, draft_buckets, target_buckets, teacher_temperature
from outrider_learning.training.packed_attention import Packing, attend_within_requests

MAX_REQUEST_TOKENS = 1024  # which bounds the activations' memory
BATCH_TOKENS = 192  # with gradients; on a few hundred requests, more steps gain more than larger ones
_BATCH_PROMPT_TOKENS = 2048
_MAX_REPEATED_TOKENS = 1 << 17  # of replies; with more than these, a job's time is better spent on one epoch


class Student:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, *, checkpoints: bool = False) -> None:
        """With `checkpoints`, it takes less memory and more time."""
        self._checkpoint = checkpoint
        self._device = device
        AttentionInterface.register("outrider_packed", attend_within_requests)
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
        if checkpoints:
            self._model.train().activation_checkpointing_enable({"use_reentrant": False})
        # A few hundred requests touch few rows of the embedding, and it is a fifth of a small model.
        self._model.get_input_embeddings().requires_grad_(False)

    def train(
        self, traces: Sequence[Trace], loss: Loss, learning_rate: float, on_progress: Callable[[float], None]
    ) -> float:
        """Returns the mean loss of the last quarter of the steps."""
        batches = [batch for _ in range(count_epochs(traces)) for batch in _pack(random.sample(traces, len(traces)))]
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
        (folder / CONFIG).write_text(json.dumps(without_file_names(config)))

    def _loss(self, batch: Sequence[Trace], loss: Loss) -> Tensor:
        # Position i predicts token i + 1. So the prompt's last token is trained on, and the reply's last is not.
        with torch.no_grad():
            prompts, _ = self._forward(batch, [range(trace.num_prompt_tokens - 1) for trace in batch], None)
        spans = [range(trace.num_prompt_tokens - 1, len(trace.tokens) - 1) for trace in batch]
        _, logits = self._forward(batch, spans, prompts)
        temperatures = (np.full(len(trace.verdicts), teacher_temperature(trace)) for trace in batch)
        target = target_buckets(
            self._join((trace.top_logprobs for trace in batch), torch.float32), self._join(temperatures, torch.float32)
        )
        draft = draft_buckets(logits, self._join(trace.top_ids for trace in batch))
        return divergence(loss, target, draft).mean()

    def _forward(
        self, batch: Sequence[Trace], spans: Sequence[range], earlier: Packing | None
    ) -> tuple[Packing, Tensor]:
        """Runs a span of each request, which follows on from an `earlier` pass. Only then does it return logits."""
        # Shapes repeat, because each new one leaves a hole in the heap, and in bf16 a compiled kernel too.
        is_bf16 = is_fast_at_bf16(self._device)
        multiple, num_tokens = 64 if is_bf16 else 8, sum(map(len, spans))
        padding = range(-num_tokens % multiple if num_tokens else multiple)
        packing = Packing(list(map(len, (*spans, padding))), earlier)
        own = (trace.tokens[span.start : span.stop] for trace, span in zip(batch, spans, strict=True))
        tokens = pad(self._join(own), (0, len(padding)))
        tokens[tokens >= self._checkpoint.config.vocab_size] = 0
        # The cache would hand the second pass weights that were converted without gradients.
        with torch.autocast(self._device.type, torch.bfloat16, enabled=is_bf16, cache_enabled=False):
            output = self._model(
                input_ids=tokens[None],
                position_ids=self._join(np.arange(span.start, span.stop) for span in (*spans, padding))[None],
                logits_to_keep=0 if earlier else 1,  # 0 keeps all
                use_cache=False,
                packing=packing,
            )
        return packing, output.logits[0, :num_tokens]

    def _join(self, arrays: Iterator[Any], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(np.concatenate(list(arrays)), dtype=dtype, device=self._device)


def count_epochs(traces: Sequence[Trace]) -> int:
    return 2 if sum(len(trace.verdicts) for trace in traces) <= _MAX_REPEATED_TOKENS else 1


def _pack(traces: Sequence[Trace]) -> list[list[Trace]]:
    """Each request goes into the first batch that has room for it, so little is left to pad."""
    batches: list[list[Trace]] = []
    rooms = np.tile((BATCH_TOKENS, _BATCH_PROMPT_TOKENS), (len(traces), 1))
    for trace in traces:
        sizes = len(trace.verdicts), trace.num_prompt_tokens
        index = int(np.append((rooms[: len(batches)] >= sizes).all(1), True).argmax())
        if index == len(batches):
            batches.append([])
        batches[index].append(trace)
        rooms[index] -= sizes
    return batches
