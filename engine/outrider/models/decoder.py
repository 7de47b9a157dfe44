"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families, written once for every back end."""

from collections.abc import Callable

import torch

from outrider.kernels.base import Kernels, Rows, Weights
from outrider.models.checkpoint import Checkpoint


class Layer:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, index: int) -> None:
        config = checkpoint.config
        prefix = f"model.layers.{index}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

        def norm(name: str, width: int) -> torch.Tensor:
            return checkpoint.read(f"{prefix}.{name}.weight", width)

        def matrix(block: str, widths: dict[str, int], depth: int, has_bias: bool) -> Weights:
            parts = [(f"{prefix}.{block}.{name}_proj", width) for name, width in widths.items()]
            weights = [checkpoint.read(f"{key}.weight", width, depth) for key, width in parts]
            bias = torch.cat([checkpoint.read(f"{key}.bias", width) for key, width in parts]) if has_bias else None
            return kernels.prepare_matrix(weights, bias)

        self.attention_norm = kernels.prepare_floats(norm("input_layernorm", hidden))
        self.qkv = matrix("self_attn", {"q": queries, "k": keys, "v": keys}, hidden, config.has_qkv_bias)
        self.head_norm = None
        if config.has_head_norm:
            query_norms = norm("self_attn.q_norm", config.head_dim).repeat(config.num_heads)
            key_norms = norm("self_attn.k_norm", config.head_dim).repeat(config.num_kv_heads)
            self.head_norm = kernels.prepare_floats(torch.cat([query_norms, key_norms]))
        self.output = matrix("self_attn", {"o": hidden}, queries, config.has_output_bias)
        self.mlp_norm = kernels.prepare_floats(norm("post_attention_layernorm", hidden))
        self.gate_up = matrix("mlp", {"gate": inner, "up": inner}, hidden, config.has_mlp_bias)
        self.down = matrix("mlp", {"down": hidden}, inner, config.has_mlp_bias)


class Decoder:
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, num_positions: int, on_progress: Callable[[float], None]
    ) -> None:
        config = checkpoint.config
        self._kernels = kernels
        self._layers = []
        for index in range(config.num_layers):
            on_progress(index / config.num_layers)
            self._layers.append(Layer(checkpoint, kernels, index))
        shape = (config.vocab_size, config.hidden_size)
        embedding = checkpoint.read("model.embed_tokens.weight", *shape)
        self._embedding = kernels.prepare_embedding(embedding)
        head = embedding if checkpoint.shares_embedding else checkpoint.read("lm_head.weight", *shape)
        self._head = kernels.prepare_matrix([head], None)
        self._final_norm = kernels.prepare_floats(checkpoint.read("model.norm.weight", config.hidden_size))
        self._rotary_table = kernels.prepare_floats(config.rotary_table(num_positions))
        on_progress(1.0)

    def forward(self) -> Rows:
        kernels = self._kernels
        hidden = kernels.embed(self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = kernels.linear(kernels.rms_norm(hidden, layer.attention_norm), layer.qkv)
            if layer.head_norm is not None:
                kernels.head_norm(qkv, layer.head_norm)
            kernels.rotate(qkv, self._rotary_table)
            attended = kernels.attention(qkv, index)
            if layer is self._layers[-1]:  # the other rows have now left all that they need to in the cache
                hidden, attended = kernels.keep_logit_rows(hidden), kernels.keep_logit_rows(attended)
            hidden = kernels.add(hidden, kernels.linear(attended, layer.output))
            inner = kernels.gated_silu(kernels.linear(kernels.rms_norm(hidden, layer.mlp_norm), layer.gate_up))
            hidden = kernels.add(hidden, kernels.linear(inner, layer.down))
        return kernels.linear(kernels.rms_norm(hidden, self._final_norm), self._head)
