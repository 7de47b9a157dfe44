"""One rank's part of a model, under tensor parallelism."""

from dataclasses import dataclass, replace

from outrider.errors import StartupError
from outrider.models.config import LayerSpec, ModelConfig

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


WHOLE = Shard()
