"""All adapters' factors for one fused projection, in the layout that every back end reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

_RANK_MULTIPLE = 2  # RANKS in kernels/cpu/csrc/lora.c


class Update(NamedTuple):
    """One adapter's term for some adjacent output features: x A^T B^T."""

    a: Tensor  # [rank, in_features]
    b: Tensor  # [width, rank], with the scale
    first_column: int


class UpdateField(IntEnum):
    """The last axis of `LoraStack.updates`."""

    RANK = 0  # 0 where an adapter has no such update
    A_START = 1  # of [rank, in_features] in the weights
    B_START = 2  # of [rank, width]
    FIRST_COLUMN = 3
    WIDTH = 4


@dataclass(frozen=True, eq=False)
class LoraStack:
    """No adapter is padded to another's rank. One adapter's updates cover different output features."""

    weights: Tensor  # flat, in the model's dtype
    updates: Tensor  # [1 + adapters, most updates, UpdateField]. The base model is adapter 0, and has none.
    max_rank: int
    max_width: int

    @classmethod
    def pack(cls, by_adapter: Sequence[Sequence[Update]], device: torch.device, dtype: torch.dtype) -> Self:
        table = torch.zeros(1 + len(by_adapter), max(map(len, by_adapter)), len(UpdateField), dtype=torch.int64)
        pieces, size = list[Tensor](), 0
        for adapter, updates in enumerate(by_adapter, 1):
            for index, update in enumerate(updates):
                a, b = (pad(each, (0, 0, 0, -len(each) % _RANK_MULTIPLE)) for each in (update.a, update.b.T))
                table[adapter, index] = torch.tensor([len(a), size, size + a.numel(), update.first_column, b.shape[1]])
                pieces += a.to(dtype).flatten(), b.to(dtype).flatten()
                size += a.numel() + b.numel()
        max_rank, max_width = (int(table[..., field].max()) for field in (UpdateField.RANK, UpdateField.WIDTH))
        return cls(torch.cat(pieces).to(device), table.to(device), max_rank, max_width)
