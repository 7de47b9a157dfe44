"""The heads' passes in differentiable form. Each yields, for every step, what its queries' logits are read from."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from outrider.models.rope import rope_table
from outrider.speculative.heads.config import HeadConfig
from outrider_learning.training.head_batch import HeadBatch, Step


class Network:
    def __init__(self, head: HeadConfig, weights: Mapping[str, Tensor], embedding: Tensor, scales: Tensor) -> None:
        """Features are divided by `scales` before any matrix reads them."""
        self._head = head
        self._weights = weights
        self._embedding = embedding
        self._scales = scales
        assert head.layer.rope is not None
        self._rope_table = rope_table(head.layer.rope, 2 * head.model.max_positions).to(scales.device)

    def logits(self, batch: HeadBatch, steps: Sequence[Step]) -> Iterator[Tensor]:
        for hidden in (self._medusa if self._head.num_parallel else self._eagle)(batch, steps):
            yield self._linear(self._norm(hidden, "norm"), "lm_head")

    def _medusa(self, batch: HeadBatch, steps: Sequence[Step]) -> Iterator[Tensor]:
        hidden = batch.features[batch.queries].float()
        for index in range(len(steps)):
            yield hidden + self._mlp(hidden / self._scales, f"heads.{index}")

    def _eagle(self, batch: HeadBatch, steps: Sequence[Step]) -> Iterator[Tensor]:
        """A query sees the known rows up to its own, and of later steps only its own, just as a guess does."""
        states = self._linear(batch.features / self._scales, "fc").float()
        inputs, positions = self._read(batch.tokens, states), batch.positions[batch.queries]
        keys, values = [self._split(inputs, "k", batch.positions)], [self._split(inputs, "v")]
        state, inputs, visible = states[batch.queries], inputs[batch.queries], [batch.visible]
        for index, step in enumerate(steps):
            if index:
                inputs = self._read(step.tokens, state)
                keys.append(self._split(inputs, "k", positions + index))
                values.append(self._split(inputs, "v"))
                visible.append(torch.eye(len(state), dtype=torch.bool, device=state.device))
            queries = self._split(inputs, "q", positions + index)
            with torch.autocast(state.device.type, enabled=False):
                attended = scaled_dot_product_attention(
                    queries, torch.cat(keys, 2), torch.cat(values, 2), torch.cat(visible, 1), enable_gqa=True
                )
            residual = self._norm(state, "midlayer.hidden_norm") if self._head.norm_before_residual else state
            state = residual + self._linear(attended[0].transpose(0, 1).flatten(1), "midlayer.self_attn.o_proj")
            state = state + self._mlp(self._norm(state, "midlayer.post_attention_layernorm"), "midlayer.mlp")
            yield state

    def _read(self, tokens: Tensor, states: Tensor) -> Tensor:
        embedded = self._norm(self._embedding[tokens].float(), "midlayer.input_layernorm")
        return torch.cat([embedded, self._norm(states, "midlayer.hidden_norm")], 1)

    def _split(self, inputs: Tensor, part: str, positions: Tensor | None = None) -> Tensor:
        """As [1, head, row, dim], rotated if there are positions."""
        heads = self._linear(inputs, f"midlayer.self_attn.{part}_proj").float()
        heads = heads.view(len(inputs), -1, self._head.layer.head_dim)
        if positions is not None:
            (low, high), (cos, sin) = heads.chunk(2, -1), self._rope_table[positions, None].chunk(2, -1)
            heads = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        return heads.transpose(0, 1)[None]

    def _mlp(self, rows: Tensor, name: str) -> Tensor:
        inner = silu(self._linear(rows, f"{name}.gate_proj")) * self._linear(rows, f"{name}.up_proj")
        return self._linear(inner, f"{name}.down_proj")

    def _linear(self, rows: Tensor, name: str) -> Tensor:
        return linear(rows, self._weights[f"{name}.weight"])

    def _norm(self, rows: Tensor, name: str) -> Tensor:
        return rms_norm(rows, rows.shape[-1:], self._weights[f"{name}.weight"], self._head.model.norm_epsilon)
