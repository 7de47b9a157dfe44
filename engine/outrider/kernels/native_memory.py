"""Memory as the C kernels want it: on huge pages, padded, and with matrices packed into panels."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

_HUGE_PAGE = 2 << 20
_MIN_MAPPING = 256 << 20
_COLUMNS_AT_ONCE = 2048  # keeps the temporaries of packing small


def padded(width: int, multiple: int = 32) -> int:
    return -(-width // multiple) * multiple


class Arena:
    """Hands out zeroed tensors that lie end to end on huge pages. A page takes memory only once it is touched."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        taken = padded(size, 64) + 64  # a kernel may read one vector past the last row
        if taken > len(self._rest):
            memory = mmap.mmap(-1, max(taken, _MIN_MAPPING) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            mapping = torch.frombuffer(memory, dtype=torch.uint8)
            self._rest = mapping[-mapping.data_ptr() % _HUGE_PAGE :]
        tensor, self._rest = self._rest[:size], self._rest[taken:]
        return tensor.view(dtype).view(shape)


@dataclass(frozen=True)
class PackedMatrix:
    panels: Tensor  # [panel, depth / 2, panel width], each element a pair of consecutive weights
    num_columns: int
    scale: Tensor | None  # of each column, where the weights are int8
    bias: Tensor | None


def pack_matrix(
    parts: Sequence[Tensor], bias: Tensor | None, panel_width: int, as_int8: bool, arena: Arena
) -> PackedMatrix:
    num_columns, depth = sum(map(len, parts)), parts[0].shape[1]
    extra_columns = padded(num_columns) - num_columns
    if any(size % 32 for part in parts for size in part.shape):
        parts = [pad(torch.cat(list(parts)), (0, padded(depth) - depth, 0, extra_columns))]
    shape = (padded(num_columns) // panel_width, padded(depth) // 2, panel_width)
    panels = arena.zeros(shape, torch.int16 if as_int8 else torch.int32)
    scales, num_packed = [], 0
    for piece in (piece for part in parts for piece in torch.split(part, _COLUMNS_AT_ONCE)):
        if as_int8:
            scales.append(piece.abs().amax(dim=1).float().clamp_(min=1e-30) / 127)
            weights = (piece / scales[-1][:, None]).round_().to(torch.int8)
        else:
            weights = piece.bfloat16()
        pairs = weights.view(panels.dtype).view(-1, panel_width, shape[1]).transpose(1, 2)
        panels[num_packed : num_packed + len(pairs)] = pairs
        num_packed += len(pairs)
    padded_bias = None if bias is None else pad(bias.float(), (0, extra_columns))
    return PackedMatrix(panels, num_columns, torch.cat(scales) if as_int8 else None, padded_bias)
