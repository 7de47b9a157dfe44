"""Declares kernels so that each is compiled once, whatever the batch, and is cheap to launch."""

import inspect
from collections.abc import Callable
from typing import Any

import triton

_KERNELS: list[Any] = []


def kernel(function: Callable[..., None]) -> Any:
    """As `triton.jit`, but with no variants for an integer's value or a pointer's alignment."""
    parameters = inspect.signature(function).parameters.values()
    varying = [parameter.name for parameter in parameters if parameter.annotation is parameter.empty]
    _KERNELS.append(triton.jit(function, do_not_specialize=varying))
    return _KERNELS[-1]


def trust_constants() -> None:
    """Stops Triton from checking at each launch that no global has changed, which takes as long as the launch."""
    for each in _KERNELS:
        getattr(each, "used_global_vals", {}).clear()
