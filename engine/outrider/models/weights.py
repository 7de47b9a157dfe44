"""How weights get from a checkpoint to a back end: a source reads them, a packer lays them out, a loader joins both."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self, TypeAlias

import torch
from torch import Tensor

from outrider.models.config import LayerSpec, ModelConfig, RopeSpec
from outrider.models.linear_weight import LinearWeight
from outrider.models.quantizers import choose_rounding, quantize
from outrider.models.rope import rope_table
from outrider.models.sharding import ROW_PARALLEL, WHOLE, Shard
from outrider.models.weight_format import WeightFormat

Packed: TypeAlias = Any  # a weight in a back end's own layout, which a model only passes on to that back end's kernels


class WeightSource(ABC):
    """Gives tensors by the names of transformers' Llama."""

    config: ModelConfig
    shard: Shard = WHOLE
    shares_embedding = False  # whether the output layer is the embedding

    @abstractmethod
    def read(self, key: str, *shape: int, split: int | None = None) -> Tensor:
        """`shape` is that of the whole tensor. With `split`, only this rank's part of that axis is returned."""

    def read_linear(self, module: str, out_features: int, in_features: int, split: int | None) -> LinearWeight:
        """One matrix or embedding without its bias, in the format that it is stored in."""
        return LinearWeight.dense(self.read(f"{module}.weight", out_features, in_features, split=split))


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
        self, out_features: Mapping[str, int], in_features: int, *, bias: bool = False, split: int | None = None
    ) -> list[Packed]:
        """Fuses the modules into as few matrices as their formats allow. The outputs of those go side by side."""

    def embedding(self, module: str, vocab_size: int, width: int) -> Packed: ...

    def output_layer(self, module: str, vocab_size: int, width: int, *, split: int | None = None) -> list[Packed]:
        """As `linear`. If the module is that of an embedding, the two share their memory where they can."""

    def norm(self, module: str, width: int) -> Packed: ...

    def qk_norm(self, query_module: str, key_module: str, layer: LayerSpec) -> Packed:
        """[(num_heads + num_kv_heads) * head_dim]: the two norms, repeated for each of this rank's heads."""

    def rope(self, rope: RopeSpec) -> Packed:
        """Layers with the same RoPE share one table."""


class WeightLoader(Loader):
    def __init__(
        self,
        source: WeightSource,
        packer: WeightPacker,
        num_positions: int,
        quantization: WeightFormat | None = None,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        """Dense matrices are rounded to `quantization`, which the back end must have kernels for.

        `pause` is called now and then during long work, so that a load beside a running engine can give way to it.
        """
        self._source = source
        self._packer = packer
        self._num_positions = num_positions
        self._quantization = quantization
        self._pause = pause
        self._rope_tables: dict[RopeSpec, Packed] = {}
        self._embeddings: dict[str, Packed] = {}  # those that an output layer could use, by module

    def linear(
        self, out_features: Mapping[str, int], in_features: int, *, bias: bool = False, split: int | None = None
    ) -> list[Packed]:
        runs: list[list[LinearWeight]] = []
        for module, width in out_features.items():
            weight = self._choose_format(self._source.read_linear(module, width, in_features, split))
            weight = replace(weight, bias=self._read_bias(module, width, split)) if bias else weight
            if not (runs and runs[-1][0].can_stack(weight)):
                runs.append([])
            runs[-1].append(weight)
        return [self._packer.pack_linear(run) for run in runs]

    def embedding(self, module: str, vocab_size: int, width: int) -> Packed:
        weight = self._source.read_linear(module, vocab_size, width, ROW_PARALLEL)
        table = self._packer.pack_embedding(weight)
        is_rounded = self._quantization and not self._stays_quantized(weight)  # as an output layer
        if self._source.shard.size == 1 and not is_rounded:  # ranks split the two along different axes
            self._embeddings[module] = table
        return table

    def output_layer(self, module: str, vocab_size: int, width: int, *, split: int | None = None) -> list[Packed]:
        if module in self._embeddings and (tied := self._packer.tie_linear(self._embeddings[module])):
            return [tied]
        weight = self._source.read_linear(module, vocab_size, width, split)
        return [self._packer.pack_linear([self._choose_format(weight, is_output_layer=True)])]

    def norm(self, module: str, width: int) -> Packed:
        return self._packer.pack_floats(self._source.read(f"{module}.weight", width))

    def qk_norm(self, query_module: str, key_module: str, layer: LayerSpec) -> Packed:
        layer = self._source.shard.narrow_layer(layer)
        counts = {query_module: layer.num_heads, key_module: layer.num_kv_heads}
        norms = [self._source.read(f"{module}.weight", layer.head_dim).repeat(n) for module, n in counts.items()]
        return self._packer.pack_floats(torch.cat(norms))

    def rope(self, rope: RopeSpec) -> Packed:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = self._packer.pack_floats(rope_table(rope, self._num_positions))
        return self._rope_tables[rope]

    def _stays_quantized(self, weight: LinearWeight) -> bool:
        return weight.format is not WeightFormat.DENSE and self._packer.supports(weight.format, weight.group_size)

    def _choose_format(self, weight: LinearWeight, *, is_output_layer: bool = False) -> LinearWeight:
        if self._stays_quantized(weight):
            return weight
        weight = weight.dequantize(self._packer.dtype)
        if self._quantization is None:
            return weight
        rounding = choose_rounding(self._quantization, weight.in_features, is_output_layer=is_output_layer)
        return quantize(weight, rounding, self._pause)

    def _read_bias(self, module: str, width: int, split: int | None) -> Tensor:
        if split == ROW_PARALLEL:  # every rank adds the bias to its term of the sum
            return self._source.read(f"{module}.bias", width).float() / self._source.shard.size
        return self._source.read(f"{module}.bias", width, split=split)


class TensorNames(Loader):
    """Loads nothing, and collects the names of the tensors that a model asks for."""

    def __init__(self) -> None:
        self.seen: set[str] = set()

    def linear(
        self, out_features: Mapping[str, int], in_features: int, *, bias: bool = False, split: int | None = None
    ) -> list[Packed]:
        self.seen.update(f"{module}.{kind}" for module in out_features for kind in ("weight", "bias")[: 1 + bias])
        return []

    def embedding(self, module: str, vocab_size: int, width: int) -> None:
        self.seen.add(f"{module}.weight")

    def output_layer(self, module: str, vocab_size: int, width: int, *, split: int | None = None) -> list[Packed]:
        return self.linear({module: vocab_size}, width)

    def norm(self, module: str, width: int) -> None:
        self.seen.add(f"{module}.weight")

    def qk_norm(self, query_module: str, key_module: str, layer: LayerSpec) -> None:
        self.seen.update((f"{query_module}.weight", f"{key_module}.weight"))

    def rope(self, rope: RopeSpec) -> None:
        return None
