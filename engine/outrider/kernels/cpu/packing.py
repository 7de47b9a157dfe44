"""Memory as the C kernels want it: on huge pages, padded, and with matrices packed into panels."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

_HUGE_PAGE = 2 << 20
_MIN_MAPPING = 256 << 20
_COLUMNS_AT_ONCE = 1024  # keeps the temporaries of packing small
_WEIGHTS_BETWEEN_PAUSES = 1 << 22  # an output layer is as large as many others together
_GROUP = 64  # int8 weights that share a scale, as in csrc/tiles.h
INT8_BYTES_PER_WEIGHT = 1 + 2 / _GROUP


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
    panels: Tensor  # as csrc/tiles.h lays them out
    num_columns: int
    bias: Tensor | None


def pack_matrix(
    parts: Sequence[Tensor],
    bias: Tensor | None,
    panel_width: int,
    as_int8: bool,
    arena: Arena,
    pause: Callable[[], None],
) -> PackedMatrix:
    num_columns, depth = sum(map(len, parts)), parts[0].shape[1]
    extra_columns, extra_depth = padded(num_columns) - num_columns, padded(depth, _GROUP if as_int8 else 32) - depth
    if extra_depth or any(len(part) % 32 for part in parts):
        parts = [pad(torch.cat(list(parts)), (0, extra_depth, 0, extra_columns))]
    # In 32-bit words, each of which holds consecutive weights of one column.
    words = int((depth + extra_depth) * panel_width * (INT8_BYTES_PER_WEIGHT if as_int8 else 2)) // 4
    panels, num_packed = arena.zeros((padded(num_columns) // panel_width, words), torch.int32), 0
    pieces_between_pauses = max(1, _WEIGHTS_BETWEEN_PAUSES // (depth * _COLUMNS_AT_ONCE))
    for count, piece in enumerate((piece for part in parts for piece in torch.split(part, _COLUMNS_AT_ONCE)), 1):
        if count % pieces_between_pauses == 0:
            pause()
        by_panel = piece.view(-1, panel_width, piece.shape[1])
        (_pack_int8 if as_int8 else _pack_bf16)(by_panel, panels[num_packed : num_packed + len(by_panel)])
        num_packed += len(by_panel)
    return PackedMatrix(panels, num_columns, None if bias is None else pad(bias.float(), (0, extra_columns)))


def _pack_bf16(weights: Tensor, panels: Tensor) -> None:
    panels.view(len(weights), -1, weights.shape[1]).copy_(weights.bfloat16().view(torch.int32).transpose(1, 2))


def _pack_int8(weights: Tensor, panels: Tensor) -> None:
    num_panels, width, _ = weights.shape
    grouped = weights.view(num_panels, width, -1, _GROUP).to(torch.float32, copy=True)
    scales = (grouped.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-30) / 127).bfloat16()
    quads = grouped.div_(scales).round_().clamp_(-127, 127).add_(128).to(torch.uint8).view(torch.int32)
    groups = panels.view(num_panels, grouped.shape[2], -1)
    groups[..., : width // 2] = (
        scales.view(num_panels, 2, width // 2, -1).permute(0, 3, 2, 1).flatten(2).view(torch.int32)
    )
    groups[..., width // 2 :].view(num_panels, grouped.shape[2], -1, width).copy_(quads.permute(0, 2, 3, 1))
