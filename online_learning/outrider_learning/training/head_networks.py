"""The heads' forward passes in differentiable form, for training. speculative/heads/ has those that serve."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from outrider.models.rope import rope_table
from outrider.speculative.heads.config import HeadConfig
from outrider_learning.training.head_batch import HeadBatch, UnrolledStep


class HeadNetwork:
    def __init__(self, head: HeadConfig, weights: Mapping[str, Tensor], embedding: Tensor, scales: Tensor) -> None:
        """The target's hidden states are divided by `scales`, one for each column, before any matrix reads them."""
        self._head = head
        self._weights = weights
        self._embedding = embedding
        self._scales = scales
        assert head.layer.rope is not None
        self._rope_table = rope_table(head.layer.rope, 2 * head.model.max_positions).to(scales.device)

    def logits(self, batch: HeadBatch, steps: Sequence[UnrolledStep]) -> Iterator[Tensor]:
        """Yields [queries, draft_vocab_size] for each step."""
        for hidden in (self._medusa if self._head.num_parallel else self._eagle)(batch, steps):
            yield self._linear(self._norm(hidden, "norm"), "lm_head")

    def _medusa(self, batch: HeadBatch, steps: Sequence[UnrolledStep]) -> Iterator[Tensor]:
        hidden = batch.features[batch.queries].float()
        for index in range(len(steps)):
            yield hidden + self._mlp(hidden / self._scales, f"heads.{index}")

    def _eagle(self, batch: HeadBatch, steps: Sequence[UnrolledStep]) -> Iterator[Tensor]:
        """As in drafting, a query sees the committed tokens up to its own, and of later steps only its own path."""
        states = self._linear(batch.features / self._scales, "fc").float()
        inputs, positions = self._attention_input(batch.tokens, states), batch.positions[batch.queries]
        keys, values = [self._project_heads(inputs, "k", batch.positions)], [self._project_heads(inputs, "v")]
        state, inputs, visible = states[batch.queries], inputs[batch.queries], [batch.visible]
        for index, step in enumerate(steps):
            if index:
                inputs = self._attention_input(step.tokens, state)
                keys.append(self._project_heads(inputs, "k", positions + index))
                values.append(self._project_heads(inputs, "v"))
                visible.append(torch.eye(len(state), dtype=torch.bool, device=state.device))
            queries = self._project_heads(inputs, "q", positions + index)
            with torch.autocast(state.device.type, enabled=False):
                attended = scaled_dot_product_attention(
                    queries, torch.cat(keys, 2), torch.cat(values, 2), torch.cat(visible, 1), enable_gqa=True
                )
            residual = self._norm(state, "midlayer.hidden_norm") if self._head.norm_before_residual else state
            state = residual + self._linear(attended[0].transpose(0, 1).flatten(1), "midlayer.self_attn.o_proj")
            state = state + self._mlp(self._norm(state, "midlayer.post_attention_layernorm"), "midlayer.mlp")
            yield state

    def _attention_input(self, tokens: Tensor, states: Tensor) -> Tensor:
        """Returns attention's input, as [tokens, 2 * hidden_size]: each normed embedding beside its normed state."""
        embedded = self._norm(self._embedding[tokens].float(), "midlayer.input_layernorm")
        return torch.cat([embedded, self._norm(states, "midlayer.hidden_norm")], 1)

    def _project_heads(self, inputs: Tensor, part: str, positions: Tensor | None = None) -> Tensor:
        """Returns queries, keys or values as [1, heads, tokens, head_dim], rotated if there are positions."""
        heads = self._linear(inputs, f"midlayer.self_attn.{part}_proj").float()
        heads = heads.view(len(inputs), -1, self._head.layer.head_dim)
        if positions is not None:
            (low, high), (cos, sin) = heads.chunk(2, -1), self._rope_table[positions, None].chunk(2, -1)
            heads = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        return heads.transpose(0, 1)[None]

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        inner = silu(self._linear(x, f"{name}.gate_proj")) * self._linear(x, f"{name}.up_proj")
        return self._linear(inner, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return linear(x, self._weights[f"{name}.weight"])

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], self._head.model.norm_epsilon)
