"""Trains a head on the target's stored hidden states, from nothing or from an earlier head."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from outrider.kernels.select import is_fast_at_bf16
from outrider.model_files.layout import CONFIG, SINGLE_FILE
from outrider.models.checkpoint import Checkpoint
from outrider.models.head_layout import FORMAT_KEY
from outrider.speculative.heads.checkpoint import EMBEDDING, HeadWeights
from outrider.trace import Trace
from outrider_learning.config import Loss
from outrider_learning.errors import LearningError
from outrider_learning.log.record import Record
from outrider_learning.training.head_batch import HeadBatch
from outrider_learning.training.head_networks import HeadNetwork
from outrider_learning.training.loop import train_loop
from outrider_learning.training.losses import divergence, draft_buckets

_UNROLLED_STEPS, _STEP_DECAY = 3, 0.8
_BATCH_QUERIES, _BATCH_TOKENS = 160, 1024  # a batch is closed once it has this many of either
_SCALE_SAMPLE = 16  # requests
_COUNTED_TOP = 4  # of the target's likeliest tokens at each position, when the vocabulary is chosen
_OUTPUT, _FINAL_NORM = "lm_head.weight", "model.norm.weight"
_READ_FEATURES = ("fc.weight", "gate_proj.weight", "up_proj.weight")

Reader = Callable[[Sequence[Record]], Iterator[Trace]]


def plan_epochs(parent: HeadWeights) -> tuple[int, float]:
    """Returns the number of epochs, and the factor on the learning rate."""
    if parent.is_random:
        return 4, 6.0
    return (2, 3.0) if FORMAT_KEY in parent.head.content else (1, 0.5)  # a published one has seen far more


class HeadStudent:
    """The output layer is never trained. Unless it came with a published head, it is rows of the target's."""

    def __init__(self, parent: HeadWeights, target: Checkpoint, device: torch.device) -> None:
        self._parent = parent
        self._head = parent.head
        self._target = target
        self._device = device
        shape = (parent.config.vocab_size, parent.config.hidden_size)
        embedding = parent.read(EMBEDDING, *shape) if parent.has_embedding else target.read_embedding()
        self._embedding = embedding.to(device)

    def train(
        self,
        records: Sequence[Record],
        read: Reader,
        loss: Loss,
        learning_rate: float,
        on_progress: Callable[[float], None],
    ) -> float:
        if not (sample := list(read(random.sample(records, min(len(records), _SCALE_SAMPLE))))):
            raise LearningError("the stored hidden states are damaged, or of other layers than this head reads")
        network = self._prepare(records, HeadBatch(sample, self._head.aux_layers, self._device))
        epochs, rate_factor = plan_epochs(self._parent)
        batches = [batch for _ in range(epochs) for batch in _pack(random.sample(records, len(records)))]
        losses = (self._loss(network, traces, loss) for batch in batches if (traces := list(read(batch))))
        parameters = [weight for weight in self._weights.values() if weight.requires_grad]
        return train_loop(parameters, losses, len(batches), learning_rate * rate_factor, on_progress)

    def save(self, folder: Path) -> None:
        """Writes the head in the original EAGLE-3 layout."""
        weights = {key: weight.detach() / self._scale_of(key) for key, weight in self._weights.items()}
        weights |= {EMBEDDING: self._embedding} if self._parent.has_embedding else {}
        tensors = {key: weight.to("cpu", torch.bfloat16).contiguous() for key, weight in weights.items()}
        tensors["d2t"] = self._vocabulary - torch.arange(len(self._vocabulary))
        tensors["t2d"] = self._draft_ids.cpu() < len(self._vocabulary)
        save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(self._head.content))

    def _prepare(self, records: Sequence[Record], sample: HeadBatch) -> HeadNetwork:
        # Some hidden dimensions are a hundred times the size of others. `save` folds the scales into the weights.
        self._scales = sample.features[sample.queries[sample.step(0).has_label > 0]].float().square().mean(0).sqrt()
        self._scales.clamp_(min=1e-2 * float(self._scales.median()) + 1e-6)
        shapes, parent = self._head.shapes(), self._parent
        if parent.is_random:
            self._weights = {key: self._load(weight) for key, weight in self._start_from_nothing().items()}
        else:
            self._weights = {
                key: self._load(parent.read(key, *shape)) * self._scale_of(key) for key, shape in shapes.items()
            }
        self._vocabulary = parent.read_vocabulary()
        if FORMAT_KEY in self._head.content:
            self._take_target_rows(records, self._head.draft_vocab_size)
        self._freeze_output_layer()
        return HeadNetwork(self._head, self._weights, self._embedding, self._scales)

    def _freeze_output_layer(self) -> None:
        if is_fast_at_bf16(self._device):
            self._weights[_OUTPUT] = self._weights[_OUTPUT].bfloat16()  # or each step would convert it
        self._draft_ids = torch.full((self._head.model.vocab_size,), len(self._vocabulary), device=self._device)
        self._draft_ids[self._vocabulary] = torch.arange(len(self._vocabulary), device=self._device)
        for key, weight in self._weights.items():
            weight.requires_grad_(key != _OUTPUT)

    def _start_from_nothing(self) -> dict[str, Tensor]:
        layer, width = self._head.layer, self._head.model.hidden_size
        weights = {
            key: torch.randn(shape) * shape[1] ** -0.5 if len(shape) == 2 else torch.ones(shape)
            for key, shape in self._head.shapes().items()
        }
        for key in weights:
            if key.endswith("down_proj.weight"):
                weights[key].zero_()
        if self._head.num_parallel:  # each head starts as the target's own output layer
            weights["norm.weight"] *= float(self._scales.square().mean().sqrt())
            return weights
        if _FINAL_NORM in self._target:
            weights["norm.weight"] = self._target.read(_FINAL_NORM, width).float() + self._target.config.norm_offset
        # A token's embedding reaches the output only through attention. With queries equal to their keys, half of the
        # heads attend to their own position from the first step.
        queries, keys = (
            weights[f"midlayer.self_attn.{part}_proj.weight"].view(layer.num_kv_heads, -1, layer.head_dim, 2 * width)
            for part in "qk"
        )
        queries[::2] = keys[::2]
        return weights

    def _take_target_rows(self, records: Sequence[Record], count: int) -> None:
        """The output layer gets this traffic's tokens, then the parent's, then the lowest ids, which are frequent."""
        size = self._head.model.vocab_size
        seen = [
            array
            for record in records
            for array in (record.trace.tokens, record.trace.top_ids[:, :_COUNTED_TOP].ravel())
        ]
        counts = np.bincount(np.concatenate(seen).clip(max=size), minlength=size + 1)[:size].astype(np.float64)
        counts[self._vocabulary.numpy()] += 0.5
        self._vocabulary = torch.tensor(np.sort(np.argsort(-counts, kind="stable")[:count]))
        self._weights[_OUTPUT] = self._load(self._target.read_output_layer()[self._vocabulary])

    def _loss(self, network: HeadNetwork, traces: Sequence[Trace], loss: Loss) -> Tensor:
        batch = HeadBatch(traces, self._head.aux_layers, self._device)
        steps = [batch.step(index) for index in range(self._head.num_parallel or _UNROLLED_STEPS)]
        with torch.autocast(self._device.type, torch.bfloat16, enabled=is_fast_at_bf16(self._device)):
            logits = list(network.logits(batch, steps))
        weights = torch.stack([step.has_label * _STEP_DECAY**index for index, step in enumerate(steps)])
        divergences = [
            divergence(loss, step.target, draft_buckets(rows, self._draft_ids[step.top_ids]))
            for step, rows in zip(steps, logits, strict=True)
        ]
        return (torch.stack(divergences) * weights).sum() / weights.sum()

    def _load(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, torch.float32, copy=True)

    def _scale_of(self, key: str) -> Tensor | float:
        return self._scales if key.endswith(_READ_FEATURES) and not key.startswith("midlayer") else 1.0


def _pack(records: Sequence[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    for record in records:
        batch.append(record)
        queries, tokens = (sum(len(getattr(one.trace, name)) for one in batch) for name in ("verdicts", "tokens"))
        if queries >= _BATCH_QUERIES or tokens >= _BATCH_TOKENS or record is records[-1]:
            yield batch
            batch = []
