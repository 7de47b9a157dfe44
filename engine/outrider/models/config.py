"""A model's architecture as plain data. Nothing here depends on a family, a file format or a back end."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class KVCacheSpec:
    """What one layer keeps of each token."""

    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer: x += attention(norm(x)), then x += mlp(norm(x)), with RMS norms and a SiLU-gated MLP."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    attention_scale: float  # multiplies each query-key product
    rope: RopeSpec | None  # None leaves queries and keys unrotated (NoPE)
    sliding_window: int | None = None  # how many positions a token sees, its own included
    qk_norm: bool = False  # an RMS norm on each query and key head, before RoPE
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    residual_multiplier: float = 1.0  # multiplies each block's output before it is added

    @property
    def kv_cache(self) -> KVCacheSpec:
        return KVCacheSpec(self.num_kv_heads, self.head_dim)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_epsilon: float
    layers: tuple[LayerSpec, ...]
    ties_embeddings: bool = False
    embedding_multiplier: float = 1.0
    logits_multiplier: float = 1.0
    # These two are no part of the architecture.
    model_type: str = field(default="llama", compare=False)
    end_tokens: frozenset[int] = field(default=frozenset(), compare=False)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def kv_cache(self) -> list[KVCacheSpec]:
        return [layer.kv_cache for layer in self.layers]


class SkippedLayers(NamedTuple):
    """The layers that run without their attention block, and without their MLP. The last layer always runs whole."""

    attention: frozenset[int] = frozenset()
    mlp: frozenset[int] = frozenset()
