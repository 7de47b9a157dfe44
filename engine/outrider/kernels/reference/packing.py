"""Weights as torch tensors on the device, and the table of formats that torch multiplies by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import WeightFormat
from outrider.models.weights import WeightPacker


class TorchLinear(Protocol):
    def multiply(self, x: Tensor) -> Tensor:
        """[tokens, in_features] -> [tokens, out_features], in the model's dtype."""


@dataclass(frozen=True, eq=False)
class DenseLinear:
    matrix: Tensor  # [out_features, in_features]
    bias: Tensor | None = None

    @classmethod
    def pack(cls, parts: Sequence[LinearWeight], packer: "TorchPacker") -> Self:
        biases = [part.bias for part in parts if part.bias is not None]
        matrix = packer.place(torch.cat([part.data for part in parts]))
        return cls(matrix, packer.place(torch.cat(biases)) if biases else None)

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.matrix.dtype), self.matrix, self.bias)


class TorchPacker(WeightPacker):
    formats: Mapping[WeightFormat, Callable[[Sequence[LinearWeight], "TorchPacker"], TorchLinear]] = {
        WeightFormat.DENSE: DenseLinear.pack
    }

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self.dtype = dtype

    def pack_linear(self, parts: Sequence[LinearWeight]) -> TorchLinear:
        return self.formats[parts[0].format](parts, self)

    def pack_embedding(self, table: LinearWeight) -> Tensor:
        return self.place(table.dequantize(self.dtype).data, copy=True)

    def tie_linear(self, embedding: Tensor) -> TorchLinear:
        return DenseLinear(embedding)

    def pack_floats(self, values: Tensor) -> Tensor:
        return self.place(values, torch.float32, copy=True)

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None, *, copy: bool = False) -> Tensor:
        """Moves a tensor to the device, by default in the model's dtype. Every weight passes through here."""
        return tensor.to(self._device, dtype or self.dtype, copy=copy)
