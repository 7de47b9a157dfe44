"""From a checkpoint to a back end: a source reads weights, a packer lays them out, a loader joins both."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import torch
from torch import Tensor

from outrider.models.config import LayerSpec, ModelConfig, MoeSpec, QueryScaling, RopeSpec
from outrider.models.linear_weight import LinearWeight
from outrider.models.sharding import WHOLE, Shard
from outrider.models.weight_format import WeightFormat

Packed: TypeAlias = Any  # a weight in a back end's own layout, which a model only passes on to that back end's kernels


@dataclass(frozen=True, eq=False)
class Rows:
    """Some output features of a stored matrix: runs of `run` features, each `stride` after the one before."""

    module: str
    total: int  # the matrix's output features
    start: int = 0
    run: int = 1
    stride: int = 1
    repeats: int = 1  # of each run

    def select(self, count: int) -> slice | Tensor:
        if self.run == self.stride and self.repeats == 1:
            return slice(self.start, self.start + count)
        indices = torch.arange(count)
        return self.start + indices // (self.run * self.repeats) * self.stride + indices % self.run


# The modules of projections of one input, or parts of them, each with its number of output features.
Projections: TypeAlias = Mapping[str, int] | Mapping[Rows, int] | Mapping[str | Rows, int]


class Expert(NamedTuple):
    gate: LinearWeight
    up: LinearWeight
    down: LinearWeight


class WeightSource(ABC):
    """Gives tensors by the names that transformers' causal model has for them."""

    config: ModelConfig
    shard: Shard = WHOLE
    shares_embedding = False  # whether the output layer is the embedding

    @abstractmethod
    def read(self, key: str, *shape: int, split: int | None = None) -> Tensor:
        """`shape` is that of the whole tensor. With `split`, only this rank's part of that axis is returned."""

    def read_linear(self, module: str, out_features: int, in_features: int, split: int | None) -> LinearWeight:
        """One matrix or embedding without its bias, in the format that it is stored in."""
        return LinearWeight.dense(self.read(f"{module}.weight", out_features, in_features, split=split))

    def read_experts(self, module: str, spec: MoeSpec, hidden_size: int) -> Iterator[Expert]:
        """Each is whole, and has its biases."""

        def read_part(name: str, out_features: int, in_features: int) -> LinearWeight:
            bias = self.read(f"{name}.bias", out_features) if spec.bias else None
            return replace(self.read_linear(name, out_features, in_features, None), bias=bias)

        size = spec.intermediate_size
        for index in range(spec.num_experts):
            gate, up = (read_part(f"{module}.{index}.{name}_proj", size, hidden_size) for name in ("gate", "up"))
            yield Expert(gate, up, read_part(f"{module}.{index}.down_proj", hidden_size, size))


class WeightPacker(ABC):
    """Copies one model's weights into a back end's memory, so that none depends on its file staying as it is."""

    formats: Collection[WeightFormat] = ()  # those that the back end has a matrix product for
    dtype: torch.dtype  # that it keeps dense weights in

    def supports(self, weight_format: WeightFormat, group_size: int) -> bool:
        """Whether it keeps such a matrix packed. Any other is dequantized as it loads."""
        return weight_format in self.formats

    @abstractmethod
    def pack_linear(self, parts: Sequence[LinearWeight]) -> Packed:
        """Stacks projections of one input, so that they take one matrix product. It `supports` them all."""

    @abstractmethod
    def pack_embedding(self, table: LinearWeight) -> Packed:
        """`table` has an output feature for each token, and is in any format."""

    @abstractmethod
    def pack_floats(self, values: Tensor) -> Packed:
        """For norm weights and RoPE tables, which stay in float32."""

    def pack_experts(self, experts: Iterable[Expert], spec: MoeSpec) -> Packed:
        return [(self.pack_linear([gate, up]), self.pack_linear([down])) for gate, up, down in experts]

    def tie_linear(self, embedding: Packed) -> Packed | None:
        """Returns an output layer on the packed embedding's own memory, if the two have the same layout."""
        return None

    def can_overwrite_with(self, other: Self) -> bool:
        """Whether the weights that `other` packed fit over these, and the back end gains by copying them there."""
        return False

    def overwrite_with(self, other: Self) -> None:
        raise NotImplementedError


class Loader(Protocol):
    """What a model's constructor loads its weights through. A module's name is a tensor's without `.weight`."""

    def linear(
        self, out_features: Projections, in_features: int, *, bias: bool = False, split: int | None = None
    ) -> list[Packed]:
        """Fuses the modules into as few matrices as their formats allow. The outputs of those go side by side."""

    def embedding(self, module: str, vocab_size: int, width: int) -> Packed: ...

    def output_layer(self, module: str, vocab_size: int, width: int, *, split: int | None = None) -> list[Packed]:
        """As `linear`. If the module is that of an embedding, the two share their memory where they can."""

    def experts(self, module: str, spec: MoeSpec, hidden_size: int) -> Packed: ...

    def floats(
        self, key: str, *shape: int, split: int | None = None, convert: Callable[[Tensor], Tensor] = torch.clone
    ) -> Packed:
        """A small tensor, in float32."""

    def scalar(self, key: str) -> float: ...

    def norm(self, module: str, width: int) -> Packed: ...

    def head_norms(self, attention_module: str, layer: LayerSpec) -> Packed:
        """Gives `AttentionLayer.head_norms`, for this rank's heads."""

    def rope(self, rope: RopeSpec) -> Packed:
        """Layers with the same RoPE share one table."""

    def query_factors(self, scaling: QueryScaling) -> Packed: ...
