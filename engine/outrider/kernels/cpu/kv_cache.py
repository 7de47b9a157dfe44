"""The KV cache in the layout of csrc/attention.c.

It is indexed through NumPy. torch would wake its own threads, which then compete with those of the kernels.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Ints
from outrider.core.block_manager import BLOCK_SIZE
from outrider.core.page_pool import PoolSize
from outrider.kernels.cpu.memory import Arena, padded
from outrider.models.config import CacheSpec, KVCacheSpec
from outrider.models.kv_cache import HiddenStateCache, KVCache

_EXTENT_BLOCKS = 32  # as in csrc/attention.c


class NativeLayerCache(NamedTuple):
    keys: int  # the address of the layer's keys in the first extent
    values: int
    extent_size: int  # in 16-bit elements, from there to the same place in the next extent
    window_pages: Tensor | None  # for a layer in the pool


class NativeHiddenStateCache(HiddenStateCache):
    def copy_slots(self, sources: Ints, destinations: Ints) -> None:
        states = self.tensor.view(torch.int16).numpy()
        moves = sources != destinations
        states[destinations[moves]] = states[sources[moves]]

    def read(self, slots: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.tensor.view(torch.int16).numpy()[slots]).view(torch.bfloat16)


class NativeKVCache(KVCache):
    def __init__(self, specs: Sequence[CacheSpec], num_blocks: int, pools: PoolSize | None, panel_width: int) -> None:
        self._panel_width = panel_width
        # Each is keys or values: [extent, layer, KV head, block, part of head, slot, ...].
        self._arrays: list[NDArray[Any]] = []
        self._window_arrays: list[NDArray[Any]] = []  # the same, by window page
        self._inputs: list[NDArray[Any]] = []  # of DeltaNet layers: [layer, window page, slot, input]
        super().__init__(specs, num_blocks, pools, torch.device("cpu"))
        self._host_maps = self._maps.numpy()

    def write_pages(self, changes: Ints) -> None:
        self._host_maps[changes[0], changes[1]] = changes[2]

    def copy_slots(self, sources: Ints, destinations: Ints) -> None:
        if not (moves := sources != destinations).any():
            return
        blocks, slots = np.divmod([sources[moves], destinations[moves]], BLOCK_SIZE)
        _move(self._arrays, blocks, slots)
        if self._window_arrays or self._inputs:
            pages = self._host_maps[0, blocks]
            _move(self._window_arrays, pages, slots)
            for inputs in self._inputs:
                inputs[:, pages[1], slots[1]] = inputs[:, pages[0], slots[0]]

    def prefault(self, blocks: range, window_pages: range) -> Iterator[None]:
        for arrays, unused in ((self._arrays, blocks), (self._window_arrays, window_pages)):
            extents, places = np.divmod(unused, _EXTENT_BLOCKS)
            for array in arrays if unused else ():
                for layer in range(array.shape[1]):
                    array[extents, layer, :, places] = 0
                    yield
        for inputs in self._inputs if window_pages else ():
            for own in inputs:
                own[window_pages.start : window_pages.stop] = 0
                yield

    def allocate_hidden_states(self, width: int) -> HiddenStateCache:
        return NativeHiddenStateCache(Arena().zeros((self.num_slots, width), torch.bfloat16))

    def _allocate_group(self, spec: KVCacheSpec, num_layers: int, num_pages: int) -> Sequence[NativeLayerCache]:
        blocks = (-(-num_pages // _EXTENT_BLOCKS), num_layers, spec.num_kv_heads, _EXTENT_BLOCKS)
        head_dim, panel = padded(spec.head_dim), self._panel_width
        keys = Arena().zeros((*blocks, head_dim // 2, BLOCK_SIZE), torch.int32).numpy()  # pairs of bfloat16
        values = Arena().zeros((*blocks, head_dim // panel, BLOCK_SIZE, panel), torch.int16).numpy()
        (self._window_arrays if spec.window else self._arrays).extend((keys, values))
        pages = self.window_pages if spec.window else None
        return [
            NativeLayerCache(keys[0, layer].ctypes.data, values[0, layer].ctypes.data, values[0].size, pages)
            for layer in range(num_layers)
        ]

    def _allocate_states(self, inputs: tuple[int, ...], states: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        group = Arena().zeros(inputs, torch.bfloat16)
        self._inputs.append(group.view(torch.int16).numpy().reshape(len(group), -1, BLOCK_SIZE, inputs[-1]))
        return group, Arena().zeros(states, torch.float32)


def _move(arrays: Sequence[NDArray[Any]], pages: Ints, slots: Ints) -> None:
    """`pages` and the `slots` in them are [2, moves]: the sources, then the destinations."""
    extents, places = np.divmod(pages, _EXTENT_BLOCKS)
    for array in arrays:
        array[extents[1], :, :, places[1], :, slots[1]] = array[extents[0], :, :, places[0], :, slots[0]]
