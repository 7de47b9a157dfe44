"""A model of any size that runs from its config alone, with random weights that take almost no memory or time."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from outrider.models.fallback.modules import UnsupportedFeatureError, find_model_class, load_modules, make_plain
from outrider.models.fallback.products import (
    Matrix,
    Product,
    is_experts,
    is_linear,
    read_expert,
    read_matrix,
    replace_experts,
)

_MAX_WIDTH, _MAX_BUFFER = 1 << 22, 1 << 28
_GAIN = 0.5  # below 1, so that rounding errors do not grow through a deep model


def build_stand_in(hf_config: Any) -> Any:
    with torch.device("meta"):
        empty = find_model_class(hf_config)(make_plain(hf_config))
    for name, tensor in (*empty.named_parameters(), *empty.named_buffers()):
        is_too_long = not isinstance(tensor, nn.Parameter) and tensor.numel() > _MAX_BUFFER
        if is_too_long or max(tensor.shape, default=0) > _MAX_WIDTH:
            raise UnsupportedFeatureError(f"the shape {tuple(tensor.shape)} for {name}")
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: _draw(name, tensor, generator)
        for name, tensor in empty.state_dict().items()
        if name not in empty.all_tied_weights_keys
    }
    model = load_modules(hf_config, tensors, torch.float32, hf_config.model_type)

    @cache
    def draw_product(out_features: int, in_features: int, variant: int) -> Product:
        columns = torch.randint(in_features, (out_features,), generator=generator)
        return partial(_select, columns, _GAIN * torch.randn(out_features, generator=generator))

    def imitate(matrix: Matrix, index: int) -> Product:
        return draw_product(*matrix.weight.shape, index % 7)  # neighbours differ, such as queries and keys

    for index, module in enumerate(model.modules()):
        if is_linear(module):
            module.forward = imitate(read_matrix(module), index)
        elif is_experts(module):
            replace_experts(module, [[imitate(matrix, index) for matrix in read_expert(module, 0)]])
            module.forward = partial(_use_one_expert, module.forward)
    return model


def _draw(name: str, empty: Tensor, generator: torch.Generator) -> Tensor:
    """Every axis steps through one short run of random numbers."""
    if not empty.is_floating_point():
        return torch.zeros((), dtype=empty.dtype).expand(empty.shape)
    values = torch.randn(1 + sum(empty.shape), generator=generator)
    if empty.ndim > 1:
        values *= max(1, empty.shape[-1]) ** -0.5
    else:
        values = 0.1 * values + (0 if name.endswith("bias") else _GAIN)
    return values.as_strided(empty.shape, [1] * empty.ndim)


def _select(columns: Tensor, factors: Tensor, x: Tensor) -> Tensor:
    """The product with a matrix that has one weight in each row."""
    return x[..., columns] * factors


def _use_one_expert(mix: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Rounding could change a router's choice between two passes that must agree."""
    mixed: Tensor = mix(hidden_states, top_k_index[:, :1] * 0, torch.ones_like(top_k_weights[:, :1]))
    return mixed
