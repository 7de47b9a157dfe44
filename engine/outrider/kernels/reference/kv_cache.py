"""The KV cache of the torch and Triton back ends. A layer's is [slots, 2 * num_kv_heads, head_dim], keys first."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Array, Ints
from outrider.core.block_manager import BLOCK_SIZE
from outrider.core.page_pool import PoolSize
from outrider.models.config import CacheSpec, KVCacheSpec
from outrider.models.kv_cache import HiddenStateCache, KVCache, find_page_slots


class PooledLayerCache(NamedTuple):
    """A sliding layer's, in a cache with pools."""

    slots: Tensor
    window_pages: Tensor


TorchLayerCache: TypeAlias = Tensor | PooledLayerCache


def split_layer(cache: TorchLayerCache) -> tuple[Tensor, Tensor | None]:
    """Returns the layer's slots, and any map from blocks to their pages."""
    return (cache, None) if isinstance(cache, Tensor) else cache


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copies an array to the device without waiting for it, which a copy from ordinary memory would do."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _indices(slots: Sequence[int] | Ints, device: torch.device) -> Tensor:
    return upload(np.array(slots, np.int64), device)


class TorchHiddenStateCache(HiddenStateCache):
    def copy_slots(self, sources: Ints, destinations: Ints) -> None:
        device, moves = self.tensor.device, sources != destinations
        self.tensor[_indices(destinations[moves], device)] = self.tensor[_indices(sources[moves], device)]

    def read(self, slots: Sequence[int]) -> Tensor:
        return self.tensor[_indices(slots, self.tensor.device)].cpu()


class TorchKVCache(KVCache):
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        num_blocks: int,
        pools: PoolSize | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._groups: list[tuple[Tensor, Tensor | None]] = []  # each [layers, slots, ...], with any map to its pages
        super().__init__(specs, num_blocks, pools, device)

    def write_pages(self, changes: Array) -> None:
        maps, blocks, entries = torch.as_tensor(changes, device=self._device)
        self._maps.index_put_((maps, blocks), entries)

    def copy_slots(self, sources: Ints, destinations: Ints) -> None:
        moves = sources != destinations
        slots = _indices(np.array([sources[moves], destinations[moves]]), self._device)
        for group, pages in self._groups:
            read, written = slots if pages is None else find_page_slots(pages, slots)
            group[:, written] = group[:, read]

    def allocate_hidden_states(self, width: int) -> HiddenStateCache:
        return TorchHiddenStateCache(torch.empty(self.num_slots, width, device=self._device, dtype=torch.bfloat16))

    def _allocate_group(self, spec: KVCacheSpec, num_layers: int, num_pages: int) -> Sequence[TorchLayerCache]:
        shape = (num_layers, num_pages * BLOCK_SIZE, 2 * spec.num_kv_heads, spec.head_dim)
        group = torch.empty(shape, device=self._device, dtype=self._dtype)
        self._groups.append((group, self.window_pages if spec.window else None))
        return [PooledLayerCache(layer, self.window_pages) if spec.window else layer for layer in group]

    def _allocate_states(self, inputs: tuple[int, ...], states: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        group = torch.empty(inputs, device=self._device, dtype=self._dtype)
        self._groups.append((group, self.window_pages))
        return group, torch.empty(states, device=self._device, dtype=torch.float32)
