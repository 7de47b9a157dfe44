"""A model of any shape with no files, for checking and timing kernels."""

import zlib

import torch

from outrider.models.config import ModelConfig
from outrider.models.weights import WeightSource


class RandomWeights(WeightSource):
    def __init__(self, config: ModelConfig, device: str | torch.device = "cpu") -> None:
        self.config = config
        self._device = device

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(key.encode()))
        values = torch.randn(shape, generator=generator, device=self._device)
        return (
            values.mul_(shape[-1] ** -0.5) if len(shape) > 1 else values.mul_(0.1).add_("norm" in key or "scal" in key)
        )
