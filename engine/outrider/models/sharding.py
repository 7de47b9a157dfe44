"""One rank's part of a model, under tensor parallelism."""

from dataclasses import dataclass, replace

from outrider.errors import StartupError
from outrider.models.config import ModelConfig


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def narrow(self, config: ModelConfig) -> ModelConfig:
        """What its kernels see. Heads must divide; any other width is padded with zeros."""
        for name, count in (("num_attention_heads", config.num_heads), ("num_key_value_heads", config.num_kv_heads)):
            if count % self.size:
                raise StartupError(
                    f"{self.size} tensor-parallel ranks cannot share the model's {name}, which is {count}"
                )
        return replace(config, num_heads=config.num_heads // self.size, num_kv_heads=config.num_kv_heads // self.size)

    def piece(self, width: int) -> tuple[slice, int]:
        """Its part of an axis, and the padding that makes that as wide as every other rank's."""
        length = -(-width // self.size)
        start, end = min(width, self.rank * length), min(width, (self.rank + 1) * length)
        return slice(start, end), length - (end - start)


WHOLE = Shard()
