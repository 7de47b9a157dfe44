"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families, written once for every back end."""

from collections.abc import Callable
from typing import Protocol

import torch

from outrider.kernels.base import Kernels, Rows, Weights
from outrider.models.config import ModelConfig

_COLUMNS, _DEPTH = 0, 1  # the axis of a matrix that tensor-parallel ranks share


class WeightSource(Protocol):
    config: ModelConfig
    shares_embedding: bool

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor: ...


class Layer:
    def __init__(self, checkpoint: WeightSource, kernels: Kernels, index: int) -> None:
        config = checkpoint.config
        prefix = f"model.layers.{index}"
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
        self.qkv = matrix("self_attn", {"q": queries, "k": keys, "v": keys}, hidden, config.has_qkv_bias)
        self.head_norm = None
        if config.has_head_norm:
            query_norms = norm("self_attn.q_norm", config.head_dim).repeat(kernels.config.num_heads)
            key_norms = norm("self_attn.k_norm", config.head_dim).repeat(kernels.config.num_kv_heads)
            self.head_norm = kernels.prepare_floats(torch.cat([query_norms, key_norms]))
        self.output = matrix("self_attn", {"o": hidden}, queries, config.has_output_bias, _DEPTH)
        self.mlp_norm = kernels.prepare_floats(norm("post_attention_layernorm", hidden))
        self.gate_up = matrix("mlp", {"gate": inner, "up": inner}, hidden, config.has_mlp_bias)
        self.down = matrix("mlp", {"down": hidden}, inner, config.has_mlp_bias, _DEPTH)


class Decoder:
    def __init__(
        self, checkpoint: WeightSource, kernels: Kernels, num_positions: int, on_progress: Callable[[float], None]
    ) -> None:
        config = checkpoint.config
        self._kernels = kernels
        self._layers = []
        for index in range(config.num_layers):
            on_progress(index / config.num_layers)
            self._layers.append(Layer(checkpoint, kernels, index))
        shape = (config.vocab_size, config.hidden_size)
        self._embedding = kernels.prepare_embedding(checkpoint.read("model.embed_tokens.weight", *shape, split=_DEPTH))
        head = "model.embed_tokens.weight" if checkpoint.shares_embedding else "lm_head.weight"
        self._head = kernels.prepare_matrix([checkpoint.read(head, *shape, split=_COLUMNS)], None)
        self._final_norm = kernels.prepare_floats(checkpoint.read("model.norm.weight", config.hidden_size))
        self._rotary_table = kernels.prepare_floats(config.rotary_table(num_positions))
        on_progress(1.0)

    def forward(self) -> Rows:
        kernels = self._kernels
        hidden = kernels.join_over_ranks(kernels.embed(self._embedding), kernels.config.hidden_size)
        for index, layer in enumerate(self._layers):
            qkv = kernels.linear(kernels.rms_norm(hidden, layer.attention_norm), layer.qkv)
            if layer.head_norm is not None:
                kernels.head_norm(qkv, layer.head_norm)
            kernels.rotate(qkv, self._rotary_table)
            attended = kernels.attention(qkv, index)
            if layer is self._layers[-1]:  # the other rows have now left all that they need to in the cache
                hidden, attended = kernels.keep_logit_rows(hidden), kernels.keep_logit_rows(attended)
            hidden = kernels.add(hidden, kernels.sum_over_ranks(kernels.linear(attended, layer.output)))
            inner = kernels.gated_silu(kernels.linear(kernels.rms_norm(hidden, layer.mlp_norm), layer.gate_up))
            hidden = kernels.add(hidden, kernels.sum_over_ranks(kernels.linear(inner, layer.down)))
        logits = kernels.linear(kernels.rms_norm(hidden, self._final_norm), self._head)
        return kernels.join_over_ranks(logits, kernels.config.vocab_size)
