"""Weights for the Triton back end, and the table of formats that it multiplies by."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Self

import torch
from torch import Tensor

from outrider.kernels.reference.packing import DenseLinear, TorchLinear, TorchPacker
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import WeightFormat


class TritonPacker(TorchPacker):
    formats: Mapping[WeightFormat, Callable[[Sequence[LinearWeight], TorchPacker], TorchLinear]] = {
        WeightFormat.DENSE: DenseLinear.pack
    }

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._tensors: list[Tensor] = []

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None, *, copy: bool = False) -> Tensor:
        if self._device.type == "cuda" and not tensor.is_cuda:
            self._tensors.append(_copy_aside(tensor, self._device, dtype or self.dtype))
        else:
            self._tensors.append(super().place(tensor, dtype, copy=copy))
        return self._tensors[-1]

    def can_overwrite_with(self, other: Self) -> bool:
        """CUDA graphs hold the weights' addresses, so a copy in place saves capturing them again."""
        return [each.shape for each in self._tensors] == [each.shape for each in other._tensors]

    def overwrite_with(self, other: Self) -> None:
        torch._foreach_copy_(self._tensors, other._tensors)


@cache
def _loading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _copy_aside(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copies from the host on a stream of its own, so that no step waits behind it. Returns once that is done."""
    placed, stream = torch.empty_like(tensor, dtype=dtype, device=device), _loading_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))  # a queued step may still use this memory
    with torch.cuda.stream(stream):
        return placed.copy_(tensor)
