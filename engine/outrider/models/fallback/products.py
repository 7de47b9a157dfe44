"""Finds the modules that multiply by large matrices, and gives them other functions to multiply with."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from outrider.models.config import MoeSpec

Product: TypeAlias = Callable[[Tensor], Tensor]  # [..., in_features] -> [..., out_features], in float32


class Matrix(NamedTuple):
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None


def is_linear(module: nn.Module) -> bool:
    """A subclass may do more than multiply."""
    return type(module) in (nn.Linear, Conv1D)


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for the stacked experts of one layer."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def describe_experts(experts: Any, top_k: int) -> MoeSpec:
    """As gated experts with the same number of weights."""
    up, down = (matrix.weight for matrix in read_expert(experts, 0))
    size = (up.numel() + down.numel()) // (3 * len(down))
    return MoeSpec(num_experts=len(experts.down_proj), top_k=top_k, intermediate_size=size)


def read_matrix(linear: Any) -> Matrix:
    return Matrix(linear.weight.T if isinstance(linear, Conv1D) else linear.weight, linear.bias)


def read_expert(experts: Any, index: int) -> list[Matrix]:
    """Returns its matrix into the inner features, and the one out of them."""

    def read(name: str) -> Matrix:
        weight = getattr(experts, name)[index]
        bias = getattr(experts, f"{name}_bias")[index] if experts.has_bias else None
        return Matrix(weight.T if experts.is_transposed else weight, bias)

    return list(map(read, _name_matrices(experts)))


def replace_linear(linear: Any, product: Product) -> None:
    linear.forward = product
    release(linear, "weight")


def replace_experts(experts: Any, products: Sequence[Sequence[Product]]) -> None:
    """`products` has each expert's two. The weak reference lets a replaced draft's weights go at once."""
    experts.forward = partial(_mix_experts, weakref.proxy(experts), products)
    for name in _name_matrices(experts):
        release(experts, name)


def release(module: nn.Module, name: str) -> None:
    """Frees a weight. Code that asks for its shape or type still works, and code that computes with it gets NaN."""
    setattr(module, name, nn.Parameter(torch.tensor(torch.nan).expand(getattr(module, name).shape), False))


def is_released(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and weight.numel() > 1 and not any(weight.stride())


def _name_matrices(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _mix_experts(
    experts: Any,
    products: Sequence[Sequence[Product]],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """[tokens, width] and two of [tokens, top_k] -> [tokens, width]. Only the chosen experts are read."""
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    chosen, order = top_k_index.flatten().sort(stable=True)
    indices, counts = torch.unique_consecutive(chosen, return_counts=True)
    inputs = hidden_states[order // top_k_index.shape[1]].split(counts.tolist())  # type: ignore[no-untyped-call]
    pairs = [products[index] for index in indices.tolist()]
    inner = activate(torch.cat([up(x) for (up, _), x in zip(pairs, inputs, strict=True)])).split(counts.tolist())
    outputs = torch.cat([down(x) for (_, down), x in zip(pairs, inner, strict=True)])
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, chosen)
    return (outputs[order.argsort()].view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1)
