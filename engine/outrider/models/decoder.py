"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families, written once for every back end."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import torch

from outrider.models.config import ModelConfig
from outrider.models.ops import Kernels, Rows, Weights

_COLUMNS, _DEPTH = 0, 1  # the axis of a matrix that tensor-parallel ranks share


class WeightSource(Protocol):
    config: ModelConfig
    shares_embedding: bool

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor: ...


class Layer:
    def __init__(self, checkpoint: WeightSource, kernels: Kernels, prefix: str, attention_input: int) -> None:
        config = checkpoint.config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

        def norm(name: str, width: int) -> torch.Tensor:
            return checkpoint.read(f"{prefix}.{name}.weight", width)

        def matrix(block: str, widths: dict[str, int], depth: int, has_bias: bool, split: int = _COLUMNS) -> Weights:
            parts = [(f"{prefix}.{block}.{name}_proj", width) for name, width in widths.items()]
            weights = [checkpoint.read(f"{key}.weight", width, depth, split=split) for key, width in parts]
            if not has_bias:
                return kernels.prepare_matrix(weights, None)
            if split == _COLUMNS:
                biases = [checkpoint.read(f"{key}.bias", width, split=split) for key, width in parts]
            else:  # every rank adds it to its term of the sum
                num_ranks = config.num_heads // kernels.config.num_heads
                biases = [checkpoint.read(f"{key}.bias", width).float() / num_ranks for key, width in parts]
            return kernels.prepare_matrix(weights, torch.cat(biases))

        self.attention_norm = kernels.prepare_floats(norm("input_layernorm", hidden))
        self.qkv = matrix("self_attn", {"q": queries, "k": keys, "v": keys}, attention_input, config.has_qkv_bias)
        self.head_norm = None
        if config.has_head_norm:
            query_norms = norm("self_attn.q_norm", config.head_dim).repeat(kernels.config.num_heads)
            key_norms = norm("self_attn.k_norm", config.head_dim).repeat(kernels.config.num_kv_heads)
            self.head_norm = kernels.prepare_floats(torch.cat([query_norms, key_norms]))
        self.output = matrix("self_attn", {"o": hidden}, queries, config.has_output_bias, _DEPTH)
        self.mlp_norm = kernels.prepare_floats(norm("post_attention_layernorm", hidden))
        self.gate_up = matrix("mlp", {"gate": inner, "up": inner}, hidden, config.has_mlp_bias)
        self.down = matrix("mlp", {"down": hidden}, inner, config.has_mlp_bias, _DEPTH)

    def attend(self, kernels: Kernels, normed: Rows, rotary_table: Weights, index: int) -> Rows:
        qkv = kernels.linear(normed, self.qkv)
        if self.head_norm is not None:
            kernels.head_norm(qkv, self.head_norm)
        kernels.rotate(qkv, rotary_table)
        return kernels.attention(qkv, index)

    def add_attended(self, kernels: Kernels, hidden: Rows, attended: Rows) -> Rows:
        return kernels.add(hidden, kernels.sum_over_ranks(kernels.linear(attended, self.output)))

    def add_mlp(self, kernels: Kernels, hidden: Rows) -> Rows:
        inner = kernels.gated_silu(kernels.linear(kernels.rms_norm(hidden, self.mlp_norm), self.gate_up))
        return kernels.add(hidden, kernels.sum_over_ranks(kernels.linear(inner, self.down)))


class Skips(NamedTuple):
    """The layers that go without each of their two blocks. The last layer always runs whole."""

    attention: frozenset[int] = frozenset()
    mlp: frozenset[int] = frozenset()


class Decoder:
    def __init__(
        self, checkpoint: WeightSource, kernels: Kernels, num_positions: int, on_progress: Callable[[float], None]
    ) -> None:
        config = checkpoint.config
        # Tables that keep the residual stream as it enters these layers. After the last, it is kept normed.
        self.taps: dict[int, torch.Tensor] = {}
        self._skips = Skips()
        self._kernels = kernels
        self._layers = []
        for index in range(config.num_layers):
            on_progress(index / config.num_layers)
            self._layers.append(Layer(checkpoint, kernels, f"model.layers.{index}", config.hidden_size))
        shape = (config.vocab_size, config.hidden_size)
        self.embedding = kernels.prepare_embedding(checkpoint.read("model.embed_tokens.weight", *shape, split=_DEPTH))
        head = "model.embed_tokens.weight" if checkpoint.shares_embedding else "lm_head.weight"
        self._head = kernels.prepare_matrix([checkpoint.read(head, *shape, split=_COLUMNS)], None)
        self._final_norm = kernels.prepare_floats(checkpoint.read("model.norm.weight", config.hidden_size))
        self._rotary_table = kernels.prepare_floats(config.rotary_table(num_positions))
        on_progress(1.0)

    def skipping(self, kernels: Kernels, skips: Skips) -> Self:
        """On the same weights."""
        twin = copy.copy(self)
        twin._kernels, twin._skips, twin.taps = kernels, skips, {}
        return twin

    def forward(self) -> Rows:
        kernels, last_tap = self._kernels, self.taps.get(len(self._layers))
        hidden = kernels.join_over_ranks(kernels.embed(self.embedding), kernels.config.hidden_size)
        for index, layer in enumerate(self._layers):
            if index in self.taps:
                kernels.keep(hidden, self.taps[index])
            if index not in self._skips.attention:
                normed = kernels.rms_norm(hidden, layer.attention_norm)
                attended = layer.attend(kernels, normed, self._rotary_table, index)
                if layer is self._layers[-1] and last_tap is None:  # the other rows have left all they need to
                    hidden, attended = kernels.keep_logit_rows(hidden), kernels.keep_logit_rows(attended)
                hidden = layer.add_attended(kernels, hidden, attended)
            if index not in self._skips.mlp:
                hidden = layer.add_mlp(kernels, hidden)
        normed = kernels.rms_norm(hidden, self._final_norm)
        if last_tap is not None:
            kernels.keep(normed, last_tap)
            normed = kernels.keep_logit_rows(normed)
        return kernels.join_over_ranks(kernels.linear(normed, self._head), kernels.config.vocab_size)
