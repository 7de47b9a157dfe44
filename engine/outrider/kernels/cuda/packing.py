"""Weights for the Triton back end. Triton is imported only once there is a quantized matrix."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from outrider.kernels.cuda.moe.stacks import StackBuilder, StackedExperts, StackKind
from outrider.kernels.cuda.quantized.layout import PLANE, Layout, Tiles, cut_into_tiles
from outrider.kernels.cuda.self_check import refuse
from outrider.kernels.reference.packing import DenseLinear, TorchLinear, TorchPacker
from outrider.models.config import MoeSpec
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import CODES, WeightFormat
from outrider.models.weights import Expert, Packed

if TYPE_CHECKING:
    from outrider.kernels.cuda.quantized.linear import QuantizedLinear

CHECKED_DEVICES = ("cuda",)  # the interpreter compiles nothing
_MIN_GROUP_SIZE = PLANE // 2  # padded to a plane, smaller groups would take more memory than dense weights
_checked: set[tuple[Layout, torch.dtype, bool]] = set()
_checked_in_stacks: set[tuple[Layout, torch.dtype, bool]] = set()


class TritonPacker(TorchPacker):
    def __init__(self, device: torch.device, dtype: torch.dtype, pause: Callable[[], None] = lambda: None) -> None:
        super().__init__(device, dtype)
        self._pause = pause
        self._tensors: list[Tensor] = []
        # All that a CUDA graph assumes of the weights, but for their addresses.
        self._structure: list[object] = []

    def supports(self, weight_format: WeightFormat, group_size: int) -> bool:
        return weight_format not in CODES or (CODES[weight_format].group_size or group_size) >= _MIN_GROUP_SIZE

    def pack_linear(self, parts: Sequence[LinearWeight]) -> TorchLinear:
        if parts[0].format is WeightFormat.DENSE:
            return DenseLinear.pack(parts, self)
        biases = [part.bias for part in parts if part.bias is not None]
        weight = LinearWeight.stack(parts)
        packed = self._pack_quantized(weight, torch.cat(biases) if biases else None)
        self._structure.append((packed.tiles.layout, weight.in_features))
        if self._device.type in CHECKED_DEVICES:
            self._check(weight, packed.tiles)
        return packed

    def pack_experts(self, experts: Iterable[Expert], spec: MoeSpec) -> StackedExperts:
        inputs, outputs, size = StackBuilder(self._pause), StackBuilder(self._pause), 0
        for index, (gate, up, down) in enumerate(experts):
            size = gate.out_features
            runs = [[gate, up]] if gate.can_stack(up) else [[gate], [up]]
            for place, run in enumerate(runs):
                self._check_stacked(run[0], inputs.add(index, run, place * size))
            self._check_stacked(down, outputs.add(index, [down]))
            self._pause()
        stacked = StackedExperts(inputs.place(self), outputs.place(self), size)
        self._structure += [stack.kind for stack in (*stacked.gate_up, *stacked.down)]
        return stacked

    def pack_embedding(self, table: LinearWeight) -> Packed:
        if table.format is not WeightFormat.DENSE and self.supports(table.format, table.group_size):
            return self.pack_linear([table])
        return super().pack_embedding(table)

    def tie_linear(self, embedding: Packed) -> TorchLinear:
        return DenseLinear(embedding) if isinstance(embedding, Tensor) else embedding

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None, *, copy: bool = False) -> Tensor:
        if self._device.type == "cuda" and not tensor.is_cuda:
            placed = _copy_aside(tensor, self._device, dtype or self.dtype)
        else:
            placed = super().place(tensor, dtype, copy=copy)
        self._tensors.append(placed)
        self._structure.append((placed.shape, placed.dtype))
        return placed

    def can_overwrite_with(self, other: Self) -> bool:
        """CUDA graphs hold the weights' addresses, so a copy in place saves capturing them again."""
        return self._structure == other._structure

    def overwrite_with(self, other: Self) -> None:
        """torch copies a list in a few kernels only if all of it has one type."""
        for dtype in {each.dtype for each in self._tensors}:
            ours, theirs = ([each for each in packer._tensors if each.dtype == dtype] for packer in (self, other))
            torch._foreach_copy_(ours, theirs)

    def _pack_quantized(self, weight: LinearWeight, bias: Tensor | None = None) -> "QuantizedLinear":
        from outrider.kernels.cuda.quantized.linear import QuantizedLinear

        layout, *tensors = cut_into_tiles(weight, self._pause)
        tiles = Tiles._make(
            [layout, *(self.place(each, each.dtype) if isinstance(each, Tensor) else None for each in tensors)]
        )
        return QuantizedLinear(tiles, weight.in_features, self.dtype, None if bias is None else self.place(bias))

    def _check(self, weight: LinearWeight, tiles: Tiles) -> None:
        from outrider.kernels.cuda.quantized.check import SAMPLE_FEATURES, find_quantized_fault

        if (kind := (tiles.layout, self.dtype, tiles.input_order is None)) not in _checked:
            sample = weight.select_outputs(slice(SAMPLE_FEATURES))
            refuse(find_quantized_fault(TritonPacker(self._device, self.dtype)._pack_quantized(sample), sample))
            _checked.add(kind)

    def _check_stacked(self, weight: LinearWeight, stack: StackKind) -> None:
        if stack.layout is None or self._device.type not in CHECKED_DEVICES:
            return
        from outrider.kernels.cuda.moe.check import find_stack_fault

        if (kind := (stack.layout, self.dtype, stack.has_order)) not in _checked_in_stacks:
            refuse(find_stack_fault(TritonPacker(self._device, self.dtype), weight))
            _checked_in_stacks.add(kind)


@cache
def _loading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _copy_aside(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copies from the host on a stream of its own, so that no step waits behind it. Returns once that is done."""
    placed, stream = torch.empty_like(tensor, dtype=dtype, device=device), _loading_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))  # a queued step may still use this memory
    with torch.cuda.stream(stream):
        return placed.copy_(tensor)
