"""The operations that a model is written against. Each back end implements them.

In the shapes, `tokens` counts the tokens of all sequences in the batch, laid end to end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from outrider.models.config import Activation, DeltaNetSpec, LayerSpec, MoeSpec
from outrider.models.kv_cache import HiddenStateCache, LayerCache, StateLayerCache
from outrider.models.lora_stack import LoraStack
from outrider.models.weights import Packed

# Each back end has its own forms of these, which a model only passes along.
Activations: TypeAlias = Any  # [tokens, width]
BatchMetadata: TypeAlias = Any  # a ForwardBatch's token ids, positions, slot mapping, block tables and tree masks


class AttentionLayer(NamedTuple):
    """All that attention needs of a layer, apart from its cache."""

    spec: LayerSpec  # with this rank's share of the heads
    rope_table: Packed | None  # [positions, rotated dimensions]; None for a layer without RoPE
    head_norms: Packed | None  # [heads * head_dim], for the first heads of `qkv`: queries, keys, and perhaps values
    norm_epsilon: float
    query_factors: Packed | None = None  # [positions]
    sinks: Packed | None = None  # [num_heads]


class DeltaNetLayer(NamedTuple):
    spec: DeltaNetSpec  # with this rank's share of the heads
    taps: Packed  # [num_taps, conv_width]; the last multiplies the token's own input
    decay_rates: Packed  # [num_value_heads]: exp(A_log)
    step_biases: Packed  # [num_value_heads]: dt_bias
    norm: Packed  # [value_dim]
    norm_epsilon: float


class MoeLayer(NamedTuple):
    spec: MoeSpec
    activation: Activation
    experts: Packed  # from `WeightPacker.pack_experts`, each with this rank's share of its intermediate features
    scales: Packed | None  # [num_experts]: they multiply the chosen experts' weights


class Kernels(ABC):
    """Stateless: the batch, the weights and the cache are arguments. No token's result depends on other sequences."""

    @abstractmethod
    def embed(self, batch: BatchMetadata, table: Packed) -> Activations:
        """Returns [tokens, width]: each token id's entry of the [vocab_size, width] table."""

    @abstractmethod
    def linear(self, x: Activations, weight: Packed) -> Activations:
        """[tokens, in_features] -> [tokens, out_features], by the matrix product for the weight's format."""

    @abstractmethod
    def add_lora(
        self, batch: BatchMetadata, x: Activations, output: Activations, stack: LoraStack, *, logit_rows_only: bool
    ) -> Activations:
        """Adds each token's own adapter to the projection of x, in place. The base model's tokens keep their bits.

        If `logit_rows_only`, both hold only the tokens that need logits.
        """

    @abstractmethod
    def add(self, residual: Activations, update: Activations) -> Activations:
        """Adds a block's output to the residual stream. Both are [tokens, width]."""

    @abstractmethod
    def scale(self, x: Activations, factor: float) -> Activations:
        """Multiplies by a constant."""

    @abstractmethod
    def soft_cap(self, x: Activations, cap: float) -> Activations:
        """Returns cap * tanh(x / cap). It may overwrite x."""

    @abstractmethod
    def rms_norm(self, x: Activations, weight: Packed, epsilon: float) -> Activations:
        """[tokens, width] -> [tokens, width]. The weight is [width]."""

    @abstractmethod
    def gated(self, gate_and_up: Activations, activation: Activation) -> Activations:
        """[tokens, 2 * width] -> [tokens, width]. The first half is the gate."""

    @abstractmethod
    def sigmoid_gate(self, x: Activations, gate: Activations) -> Activations:
        """Returns x * sigmoid(gate). The gate is as wide as x, or has one column."""

    @abstractmethod
    def columns(self, x: Activations, start: int, width: int) -> Activations:
        """Returns x[:, start : start + width]."""

    @abstractmethod
    def concat(self, left: Activations, right: Activations) -> Activations:
        """[tokens, a] and [tokens, b] -> [tokens, a + b]."""

    @abstractmethod
    def attention(
        self, batch: BatchMetadata, qkv: Activations, layer: AttentionLayer, cache: LayerCache
    ) -> Activations:
        """Applies any QK-norm and RoPE, stores the keys and values, and attends under the batch's causal or tree mask.

        [tokens, (num_heads + 2 * num_kv_heads) * head_dim] -> [tokens, num_heads * head_dim]. It overwrites `qkv`.
        In a layer with a `kv_source`, `qkv` has only the queries, and the cache already has these tokens.
        """

    def delta_net(
        self, batch: BatchMetadata, inputs: Activations, layer: DeltaNetLayer, cache: StateLayerCache
    ) -> Activations:
        """[tokens, input_width] -> [tokens, num_value_heads * value_dim]. kernels/reference/delta_net.py defines it."""
        raise NotImplementedError

    def moe(self, x: Activations, router_logits: Activations, layer: MoeLayer) -> Activations:
        """[tokens, width] and [tokens, num_experts] -> [tokens, width]. It reads only the experts that are chosen.

        Among equal logits the first expert wins. A token's experts are summed in an order that no other token changes.
        """
        raise NotImplementedError

    @abstractmethod
    def select_logit_rows(self, batch: BatchMetadata, x: Activations) -> Activations:
        """[tokens, width] -> [tokens that need logits, width]."""

    @abstractmethod
    def store_hidden(self, batch: BatchMetadata, x: Activations, cache: HiddenStateCache) -> None:
        """Writes each token's hidden state to its slot."""

    @abstractmethod
    def load_hidden(self, batch: BatchMetadata, cache: HiddenStateCache) -> Activations:
        """Returns [tokens, width]: what the cache holds in each token's slot."""

    def add_branches(self, left: Activations, right: Activations) -> Activations:
        """As `add`, for a sum that is not the residual stream."""
        return self.add(left, right)

    def gather_hidden(self, batch: BatchMetadata, cache: HiddenStateCache) -> Activations:
        """As `load_hidden`, for a batch that holds slots of this cache in place of its token ids."""
        return self.embed(batch, cache.tensor)

    def output_layer(self, layer: Callable[..., Activations], *states: Activations) -> Activations:
        """Ends a forward pass with `layer(*states)`, from [tokens that need logits, width] to their logits."""
        return layer(*states)

    def all_reduce(self, x: Activations) -> Activations:
        """Sums over the tensor-parallel ranks."""
        return x

    def all_gather(self, x: Activations, width: int) -> Activations:
        """Concatenates the tensor-parallel ranks' [tokens, part] into [tokens, width], which drops their padding."""
        return x
