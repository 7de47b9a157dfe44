"""What every block is made of."""

from collections.abc import Sequence
from functools import reduce

from outrider.models.config import ModelConfig
from outrider.models.ops import Activations, Kernels
from outrider.models.weights import Loader, Packed


def project(ops: Kernels, x: Activations, matrices: Sequence[Packed]) -> Activations:
    """Applies what `Loader.linear` returned: one matrix, or several if its parts differ in format."""
    return reduce(ops.concat, [ops.linear(x, matrix) for matrix in matrices])


def scale(ops: Kernels, x: Activations, factor: float) -> Activations:
    return x if factor == 1 else ops.scale(x, factor)


class Norm:
    def __init__(self, config: ModelConfig, load: Loader, module: str, width: int | None = None) -> None:
        self._weight = load.norm(module, width or config.hidden_size)
        self._epsilon = config.norm_epsilon

    def __call__(self, ops: Kernels, x: Activations) -> Activations:
        return ops.rms_norm(x, self._weight, self._epsilon)
