"""One rank's part of a model, under tensor parallelism."""

from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn.functional import pad

from outrider.errors import StartupError
from outrider.models.config import DeltaNetSpec, LayerSpec, ModelConfig
from outrider.models.linear_weight import LinearWeight

# The axis of a [out_features, in_features] matrix that the ranks share, by Megatron's names.
COLUMN_PARALLEL, ROW_PARALLEL = 0, 1


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def narrow(self, config: ModelConfig) -> ModelConfig:
        """The config with this rank's share of the heads. Heads must divide; any other width is padded with zeros."""
        return replace(config, layers=tuple(map(self.narrow_layer, config.layers)))

    def narrow_layer(self, layer: LayerSpec) -> LayerSpec:
        if layer.delta_net:
            return replace(layer, delta_net=self.narrow_delta_net(layer.delta_net))
        num_heads = self._divide("num_attention_heads", layer.num_heads)
        num_kv_heads = self._divide("num_key_value_heads", layer.num_kv_heads * self.count_kv_copies(layer))
        return replace(layer, num_heads=num_heads, num_kv_heads=num_kv_heads)

    def narrow_delta_net(self, spec: DeltaNetSpec) -> DeltaNetSpec:
        num_key_heads = self._divide("linear_num_key_heads", spec.num_key_heads)
        return replace(spec, num_key_heads=num_key_heads, num_value_heads=spec.num_value_heads // self.size)

    def count_kv_copies(self, layer: LayerSpec) -> int:
        """How many ranks hold each KV head."""
        return 1 if self.size % layer.num_kv_heads else self.size // layer.num_kv_heads

    def piece(self, width: int) -> tuple[slice, int]:
        """Returns this rank's part of an axis, and the padding that makes it as wide as every other rank's."""
        length = -(-width // self.size)
        start, end = min(width, self.rank * length), min(width, (self.rank + 1) * length)
        return slice(start, end), length - (end - start)

    def narrow_weight(self, weight: LinearWeight, split: int | None) -> LinearWeight:
        """This rank's part of a whole matrix, in the same format."""
        if split is None or self.size == 1:
            return weight
        if split == ROW_PARALLEL:
            return weight.select_inputs(*self.piece(weight.in_features))
        features, padding = self.piece(weight.out_features)
        return LinearWeight.stack([weight.select_outputs(features)], padding)

    def narrow_bias(self, bias: Tensor, split: int | None) -> Tensor:
        if split == COLUMN_PARALLEL:
            features, padding = self.piece(len(bias))
            return pad(bias[features], (0, padding))
        return bias if split is None else bias.float() / self.size  # every rank adds it to its term of the sum

    def _divide(self, name: str, count: int) -> int:
        if count % self.size:
            raise StartupError(f"{self.size} tensor-parallel ranks cannot share the model's {name}, which is {count}")
        return count // self.size


WHOLE = Shard()
