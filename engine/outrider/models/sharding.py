"""One rank's part of a model, under tensor parallelism."""

from dataclasses import dataclass, replace

from outrider.errors import StartupError
from outrider.models.config import LayerSpec, ModelConfig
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
        for name, count in (("num_attention_heads", layer.num_heads), ("num_key_value_heads", layer.num_kv_heads)):
            if count % self.size:
                raise StartupError(
                    f"{self.size} tensor-parallel ranks cannot share the model's {name}, which is {count}"
                )
        return replace(layer, num_heads=layer.num_heads // self.size, num_kv_heads=layer.num_kv_heads // self.size)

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


WHOLE = Shard()
