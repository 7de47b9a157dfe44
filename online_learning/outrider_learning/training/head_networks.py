"""The heads' forward passes in differentiable form, for training. speculative/heads/ has those that serve."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from outrider.models.rope import rope_table
from outrider.speculative.heads.config import HeadConfig
from outrider.trace import MAX_FEATURE_TOKENS
from outrider_learning.training.head_batch import HeadBatch, UnrolledStep


class HeadNetwork:
    _attention = "midlayer.self_attn"

    def __init__(self, head: HeadConfig, weights: Mapping[str, Tensor], embedding: Tensor, scales: Tensor) -> None:
        """The target's hidden states are divided by `scales`, one for each column, before any matrix reads them."""
        self._head = head
        self._weights = weights
        self._embedding = embedding
        self._scales = scales
        assert head.layer.rope is not None
        self._rope_table = rope_table(head.layer.rope, 2 * MAX_FEATURE_TOKENS).to(scales.device)

    def logits(self, batch: HeadBatch, steps: Sequence[UnrolledStep]) -> Iterator[Tensor]:
        """Yields [queries, draft_vocab_size] for each step."""
        for hidden in (self._medusa if self._head.num_parallel else self._unroll)(batch, steps):
            yield self._linear(self._norm_output(hidden), "lm_head")

    def _medusa(self, batch: HeadBatch, steps: Sequence[UnrolledStep]) -> Iterator[Tensor]:
        hidden = batch.features[batch.queries].float()
        for index in range(len(steps)):
            yield hidden + self._mlp(hidden / self._scales, f"heads.{index}")

    def _unroll(self, batch: HeadBatch, steps: Sequence[UnrolledStep]) -> Iterator[Tensor]:
        """As in drafting, a query sees the committed tokens up to its own, and of later steps only its own path."""
        residual, inputs = self._enter_layer(batch.tokens, self._first_states(batch.features))
        keys, values = [self._rotate(self._keys(inputs), batch.positions)], [self._split_heads(inputs, "v")]
        residual, inputs, positions = residual[batch.queries], inputs[batch.queries], batch.positions[batch.queries]
        state, visible = residual, [batch.visible]
        for index, step in enumerate(steps):
            if index:
                residual, inputs = self._enter_layer(step.tokens, state)
                keys.append(self._rotate(self._keys(inputs), positions + index))
                values.append(self._split_heads(inputs, "v"))
                visible.append(torch.eye(len(state), dtype=torch.bool, device=state.device))
            queries, gate = self._queries(inputs)
            parts = self._rotate(queries, positions + index), torch.cat(keys), torch.cat(values)
            queries, all_keys, all_values = (part.transpose(0, 1)[None] for part in parts)
            with torch.autocast(state.device.type, enabled=False):
                mask = torch.cat(visible, 1)
                attended = scaled_dot_product_attention(queries, all_keys, all_values, mask, enable_gqa=True)
            gated = (attended[0].transpose(0, 1) * gate).flatten(1)
            state = self._leave_layer(residual + self._linear(gated, f"{self._attention}.o_proj"))
            yield state

    def _first_states(self, features: Tensor) -> Tensor:
        return self._linear(features / self._scales, "fc").float()

    def _enter_layer(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the residual stream, and attention's input: each normed embedding beside its normed state."""
        embedded = self._norm(self._embedding[tokens].float(), "midlayer.input_layernorm")
        normed = self._norm(states, "midlayer.hidden_norm")
        return normed if self._head.norm_before_residual else states, torch.cat([embedded, normed], 1)

    def _leave_layer(self, hidden: Tensor) -> Tensor:
        """From the residual stream after attention to the state that the next step reads."""
        return hidden + self._mlp(self._norm(hidden, "midlayer.post_attention_layernorm"), "midlayer.mlp")

    def _norm_output(self, state: Tensor) -> Tensor:
        return self._norm(state, "norm")

    def _queries(self, inputs: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns them with the factor on attention's output."""
        return self._split_heads(inputs, "q"), 1.0

    def _keys(self, inputs: Tensor) -> Tensor:
        return self._split_heads(inputs, "k")

    def _split_heads(self, inputs: Tensor, part: str) -> Tensor:
        """Returns a projection as [tokens, heads, head_dim]."""
        heads = self._linear(inputs, f"{self._attention}.{part}_proj").float()
        return heads.view(len(inputs), -1, self._head.layer.head_dim)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        width = self._rope_table.shape[1]
        (low, high), (cos, sin) = heads[..., :width].chunk(2, -1), self._rope_table[positions, None].chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, heads[..., width:]], -1)

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        inner = silu(self._linear(x, f"{name}.gate_proj")) * self._linear(x, f"{name}.up_proj")
        return self._linear(inner, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._weights[f"{name}.weight"] + self._head.model.norm_offset
        return rms_norm(x, x.shape[-1:], weight, self._head.model.norm_epsilon)
