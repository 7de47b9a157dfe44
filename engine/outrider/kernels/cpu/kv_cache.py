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
from outrider.kernels.cpu.memory import Arena, padded
from outrider.models.config import CacheSpec, DeltaNetSpec, KVCacheSpec
from outrider.models.kv_cache import HiddenStateCache, KVCache, StateLayerCache

_EXTENT_BLOCKS = 32  # as in csrc/attention.c


class NativeLayerCache(NamedTuple):
    keys: int  # the address of the layer's keys in the first extent
    values: int
    extent_size: int  # in 16-bit elements, from there to the same place in the next extent


class NativeHiddenStateCache(HiddenStateCache):
    def copy_slots(self, sources: Ints, destinations: Ints) -> None:
        states = self.tensor.view(torch.int16).numpy()
        moves = sources != destinations
        states[destinations[moves]] = states[sources[moves]]

    def read(self, slots: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.tensor.view(torch.int16).numpy()[slots]).view(torch.bfloat16)


class NativeKVCache(KVCache):
    def __init__(self, specs: Sequence[CacheSpec], num_blocks: int, panel_width: int) -> None:
        self._num_extents = -(-num_blocks // _EXTENT_BLOCKS)
        self._panel_width = panel_width
        # Each is keys or values: [extent, layer, KV head, block, part of head, slot, ...].
        self._arrays: list[NDArray[Any]] = []
        self._inputs: list[NDArray[Any]] = []  # of DeltaNet layers: [layer, slot, input]
        super().__init__(specs, num_blocks)

    def copy_slots(self, sources: Ints, destinations: Ints) -> None:
        if not (moves := sources != destinations).any():
            return
        shape = (self._num_extents, _EXTENT_BLOCKS, BLOCK_SIZE)
        from_extent, from_block, from_slot = np.unravel_index(sources[moves], shape)
        to_extent, to_block, to_slot = np.unravel_index(destinations[moves], shape)
        for array in self._arrays:
            array[to_extent, :, :, to_block, :, to_slot] = array[from_extent, :, :, from_block, :, from_slot]
        for inputs in self._inputs:
            inputs[:, destinations[moves]] = inputs[:, sources[moves]]

    def prefault(self, blocks: range) -> Iterator[None]:
        extents, places = np.divmod(blocks, _EXTENT_BLOCKS)
        for array in self._arrays:
            for layer in range(array.shape[1]):
                array[extents, layer, :, places] = 0
                yield

    def allocate_hidden_states(self, width: int) -> HiddenStateCache:
        return NativeHiddenStateCache(Arena().zeros((self.num_slots, width), torch.bfloat16))

    def _allocate_group(self, spec: KVCacheSpec, num_layers: int) -> Sequence[NativeLayerCache]:
        blocks = (self._num_extents, num_layers, spec.num_kv_heads, _EXTENT_BLOCKS)
        head_dim, panel = padded(spec.head_dim), self._panel_width
        keys = Arena().zeros((*blocks, head_dim // 2, BLOCK_SIZE), torch.int32).numpy()  # pairs of bfloat16
        values = Arena().zeros((*blocks, head_dim // panel, BLOCK_SIZE, panel), torch.int16).numpy()
        self._arrays += keys, values
        return [
            NativeLayerCache(keys[0, layer].ctypes.data, values[0, layer].ctypes.data, values[0].size)
            for layer in range(num_layers)
        ]

    def _allocate_states(self, spec: DeltaNetSpec, num_layers: int) -> Sequence[StateLayerCache]:
        inputs = torch.zeros(num_layers, self.num_slots, spec.input_width, dtype=torch.bfloat16)
        states = inputs.new_zeros(
            num_layers, 4, spec.num_value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32
        )
        window_pages = torch.arange(self.num_slots // BLOCK_SIZE, device=inputs.device)
        state_pages = torch.zeros_like(window_pages)
        self._inputs.append(inputs.view(torch.int16).numpy())
        return [StateLayerCache(*own, window_pages, state_pages) for own in zip(inputs, states, strict=True)]
