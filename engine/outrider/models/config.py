"""A model's architecture as plain data. Nothing here depends on a family, a file format or a back end."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # one for each pair of the dimensions that rotate, which are a head's first
    scale: float = 1.0  # multiplies the cosines and sines


class QueryScaling(NamedTuple):
    """Multiplies a query by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


class Activation(NamedTuple):
    """Of a gated MLP: g * sigmoid(slope * g + cubic * g^3) * (u + offset), where g is the gate and u the up projection.

    g is first cut off at `limit`, and u at plus and minus `limit`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # (1 + tanh(x)) / 2 = sigmoid(2x)


@dataclass(frozen=True)
class KVCacheSpec:
    """What an attention layer keeps of each token."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None  # how many positions a token reads, if the layer slides


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet. Each value head has a [key_dim, value_dim] state in place of keys and values."""

    num_key_heads: int
    num_value_heads: int  # a multiple: value head h uses key head h // (num_value_heads / num_key_heads)
    key_dim: int
    value_dim: int
    num_taps: int  # of the causal convolution

    @property
    def conv_width(self) -> int:
        """The queries, keys and values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        """What it takes of each token: the convolution's input, then each value head's b, then each one's a."""
        return self.conv_width + 2 * self.num_value_heads


CacheSpec: TypeAlias = KVCacheSpec | DeltaNetSpec


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """A mixture of experts: each token takes the weighted sum of the `top_k` MLPs that its router scores highest."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    renormalizes: bool = True  # whether the softmax covers only the chosen experts
    bias: bool = False  # in the router and the experts
    shared_size: int = 0  # of an MLP that every token takes too, times a sigmoid gate
    is_beside_mlp: bool = False  # as in Gemma 4: beside the layer's dense MLP, with its own norms and learned scales
    # How the checkpoint stores them. The modules are named from the layer on.
    router_module: str = "mlp.gate"
    experts_module: str = "mlp.experts"
    is_interleaved: bool = False  # as in gpt-oss: inputs come first, and the gate and up features alternate


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer: x += attention(norm(x)), then x += mlp(norm(x)), with RMS norms and a gated MLP."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    attention_scale: float  # multiplies each query-key product
    rope: RopeSpec | None  # None leaves queries and keys unrotated (NoPE)
    sliding_window: int | None = None  # how many positions a token sees, its own included
    qk_norm: bool = False  # an RMS norm on each query and key head, before RoPE
    value_norm: bool = False  # with `qk_norm`: one without a weight on each value head
    values_from_keys: bool = False  # the key projection gives the values too
    kv_source: int | None = None  # an earlier layer, with its window, whose keys and values it reads. These come last.
    query_scaling: QueryScaling | None = None
    attention_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    has_sinks: bool = False  # each head has a learned score that joins its softmax, and has no value
    has_output_gate: bool = False  # a second half of each head's query projection gates its output, by a sigmoid
    delta_net: DeltaNetSpec | None = None  # in place of attention
    moe: MoeSpec | None = None  # in place of the MLP
    activation: Activation = SILU
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    is_fused: bool = False  # the checkpoint has `qkv_proj` and `gate_up_proj`
    has_output_norms: bool = False  # each block's output is normed before it is added
    residual_multiplier: float = 1.0  # multiplies each block's output before it is added
    has_layer_scalar: bool = False  # a stored number multiplies the layer's whole output

    @property
    def kv_cache(self) -> CacheSpec:
        return self.delta_net or KVCacheSpec(self.num_kv_heads, self.head_dim, self.sliding_window)

    @property
    def num_new_kv_heads(self) -> int:
        """How many key heads, and how many value heads, it computes for each token."""
        return self.num_kv_heads if self.kv_source is None else 0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_epsilon: float
    layers: tuple[LayerSpec, ...]
    ties_embeddings: bool = False
    norm_offset: float = 0.0  # is added to the stored weights of the RMS norms
    embedding_multiplier: float = 1.0
    logits_multiplier: float = 1.0
    logits_cap: float | None = None  # as `attention_cap`
    layer_input_size: int = 0  # of the embedding that each layer has of the token, as in Gemma 4's small models
    transformers_class: str | None = None  # runs a model that has no family; its layers then give only sizes
    # These two are no part of the architecture.
    model_type: str = field(default="llama", compare=False)
    end_tokens: frozenset[int] = field(default=frozenset(), compare=False)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def kv_cache(self) -> list[CacheSpec]:
        return [layer.kv_cache for layer in self.layers if layer.kv_source is None]


class SkippedLayers(NamedTuple):
    """The layers that run without their attention block, and without their MLP. The last layer always runs whole."""

    attention: frozenset[int] = frozenset()
    mlp: frozenset[int] = frozenset()
