"""Loads each of a model's projections together with this rank's part of every adapter's factors for it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad

from outrider.models.decoder import OUTPUT_MODULE
from outrider.models.lora.adapter import Adapter
from outrider.models.lora_stack import LoraStack, Update
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, Shard
from outrider.models.weights import Loader, Packed, Projections, Rows


class AdaptedMatrix(NamedTuple):
    base: Sequence[Packed]
    stack: LoraStack


def adapt_loader(
    base: Loader, adapters: Sequence[Adapter], shard: Shard, device: torch.device, dtype: torch.dtype
) -> Loader:
    return cast(Loader, _AdapterLoader(base, adapters, shard, device, dtype)) if adapters else base


class _AdapterLoader:
    """A projection that no adapter changes is loaded as it would be without them."""

    def __init__(
        self, base: Loader, adapters: Sequence[Adapter], shard: Shard, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._base, self._shard, self._device, self._dtype = base, shard, device, dtype
        self._adapters = [(adapter, safe_open(adapter.file, "pt")) for adapter in adapters]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def linear(
        self, out_features: Projections, in_features: int, *, bias: bool = False, split: int | None = None
    ) -> list[Packed]:
        return self._adapt(self._base.linear(out_features, in_features, bias=bias, split=split), out_features, split)

    def output_layer(self, module: str, vocab_size: int, width: int, *, split: int | None = None) -> list[Packed]:
        """As in PEFT, an adapter of a tied output layer leaves the embedding as it is."""
        matrices = self._base.output_layer(module, vocab_size, width, split=split)
        return self._adapt(matrices, {OUTPUT_MODULE: vocab_size}, split)

    def _adapt(self, matrices: list[Packed], out_features: Projections, split: int | None) -> list[Packed]:
        parts = [(part if isinstance(part, Rows) else Rows(part, width), width) for part, width in out_features.items()]
        by_adapter = [list(self._read_updates(adapter, file, parts, split)) for adapter, file in self._adapters]
        if not any(by_adapter):
            return matrices
        return [AdaptedMatrix(matrices, LoraStack.pack(by_adapter, self._device, self._dtype))]

    def _read_updates(
        self, adapter: Adapter, file: Any, parts: Sequence[tuple[Rows, int]], split: int | None
    ) -> Iterator[Update]:
        """Adjacent parts of one stored matrix have the same A, and so make one update."""
        column, num_sharing = 0, self._shard.size if split == COLUMN_PARALLEL else 1
        for module, group in groupby(parts, lambda part: part[0].module):
            own = list(group)
            if factors := adapter.modules.get(module):
                a, b = file.get_tensor(factors.a).float(), file.get_tensor(factors.b).float() * factors.scale
                pieces = [b[rows.select(width)] for rows, width in own]
                if split == COLUMN_PARALLEL:
                    pieces = [self._take_share(piece.T).T for piece in pieces]
                yield Update(self._take_share(a) if split == ROW_PARALLEL else a, torch.cat(pieces), column)
            column += sum(-(-width // num_sharing) for _, width in own)

    def _take_share(self, matrix: Tensor) -> Tensor:
        columns, padding = self._shard.piece(matrix.shape[1])
        return pad(matrix[:, columns], (0, padding))
