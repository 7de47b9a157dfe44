"""Trains a target's own MTP layer further. speculative/heads/mtp.py has the forward pass that serves."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import linear, silu
from torch.utils.checkpoint import checkpoint

from outrider.model_files.layout import CONFIG, SINGLE_FILE
from outrider.models.mtp_layout import LAYER, PREFIX
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.config import cut_vocab_size
from outrider.speculative.heads.mtp_weights import EXPERTS
from outrider_learning.log.record import Record
from outrider_learning.training.head_batch import HeadBatch
from outrider_learning.training.head_networks import HeadNetwork
from outrider_learning.training.head_student import HeadStudent


class MtpNetwork(HeadNetwork):
    _attention = f"{LAYER}.self_attn"

    def __init__(self, parent: HeadWeights, weights: Mapping[str, Tensor], embedding: Tensor) -> None:
        """The routed experts are the parent's. They stay in 16 bits, and get no gradient."""
        device, moe = embedding.device, parent.head.layer.moe
        super().__init__(parent.head, weights, embedding, torch.ones(1, device=device))
        experts = parent.read_experts(EXPERTS, moe, parent.config.hidden_size) if moe else ()
        self._experts = [
            [part.dequantize(torch.bfloat16).data.to(device, copy=True) for part in expert] for expert in experts
        ]

    def _first_states(self, features: Tensor) -> Tensor:
        return features.float()

    def _enter_layer(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self._norm(self._embedding[tokens].float(), f"{PREFIX}pre_fc_norm_embedding")
        joined = torch.cat([embedded, self._norm(states, f"{PREFIX}pre_fc_norm_hidden")], 1)
        hidden = self._linear(joined, f"{PREFIX}fc").float()
        return hidden, self._norm(hidden, f"{LAYER}.input_layernorm")

    def _leave_layer(self, hidden: Tensor) -> Tensor:
        normed, mlp = self._norm(hidden, f"{LAYER}.post_attention_layernorm"), f"{LAYER}.mlp"
        if moe := self._head.layer.moe:
            gate = self._linear(normed, f"{mlp}.shared_expert_gate").sigmoid()
            update = self._mix_experts(normed, moe.top_k) + gate * self._mlp(normed, f"{mlp}.shared_expert")
        else:
            update = self._mlp(normed, mlp)
        return self._norm(hidden + update, f"{PREFIX}norm")

    def _norm_output(self, state: Tensor) -> Tensor:
        return state

    def _queries(self, inputs: Tensor) -> tuple[Tensor, Tensor | float]:
        both = self._split_heads(inputs, "q")  # each head's query, then its gate
        return self._norm(both[:, ::2], f"{self._attention}.q_norm"), both[:, 1::2].sigmoid()

    def _keys(self, inputs: Tensor) -> Tensor:
        return self._norm(self._split_heads(inputs, "k"), f"{self._attention}.k_norm")

    def _mix_experts(self, x: Tensor, top_k: int) -> Tensor:
        scores, chosen = self._linear(x, f"{LAYER}.mlp.gate").float().topk(top_k)
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount().tolist()
        groups = zip(torch.split(x[order // top_k], counts), self._experts, strict=False)
        # The backward pass converts each expert again. Otherwise each step would keep a float32 copy of them all.
        outputs = [
            checkpoint(_run_expert, rows, *expert, use_reentrant=False, preserve_rng_state=False)
            for rows, expert in groups
            if len(rows)
        ]
        by_token = torch.cat(outputs)[order.argsort()].view(*chosen.shape, -1)
        return (by_token * scores.softmax(1)[..., None]).sum(1)


def _run_expert(x: Tensor, *matrices: Tensor) -> Tensor:
    is_autocast = torch.is_autocast_enabled(x.device.type)
    gate, up, down = matrices if is_autocast else (matrix.float() for matrix in matrices)
    return linear(silu(linear(x, gate)) * linear(x, up), down)


class MtpStudent(HeadStudent):
    """The loss is over the traffic's part of the vocabulary, which saves most of the work. Serving uses all of it."""

    def save(self, folder: Path) -> None:
        tensors = {
            key: self._weights[key].detach().to("cpu", torch.bfloat16).contiguous() for key in self._head.shapes()
        }
        save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(self._head.content))

    def _prepare(self, records: Sequence[Record], sample: HeadBatch) -> HeadNetwork:
        self._weights = {key: self._load(self._parent.read(key, *shape)) for key, shape in self._head.shapes().items()}
        self._vocabulary = self._parent.read_vocabulary()
        self._take_target_rows(records, cut_vocab_size(self._head.model.vocab_size))
        self._freeze_output_layer()
        return MtpNetwork(self._parent, self._weights, self._embedding)
