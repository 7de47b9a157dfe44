"""Weights for the Triton back end, and the table of formats that it multiplies by."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from outrider.kernels.reference.packing import DenseLinear, TorchLinear, TorchPacker
from outrider.models.linear_weight import LinearWeight, WeightFormat


class TritonPacker(TorchPacker):
    formats: Mapping[WeightFormat, Callable[[Sequence[LinearWeight], TorchPacker], TorchLinear]] = {
        WeightFormat.DENSE: DenseLinear.pack
    }

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._tensors: list[Tensor] = []

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None, *, copy: bool = False) -> Tensor:
        self._tensors.append(super().place(tensor, dtype, copy=copy))
        return self._tensors[-1]

    def can_overwrite_with(self, other: Self) -> bool:
        """CUDA graphs hold the weights' addresses, so a copy in place saves capturing them again."""
        return [each.shape for each in self._tensors] == [each.shape for each in other._tensors]

    def overwrite_with(self, other: Self) -> None:
        torch._foreach_copy_(self._tensors, other._tensors)
