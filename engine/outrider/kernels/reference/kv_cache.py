"""The KV cache of the torch and Triton back ends. A layer's is [slots, 2 * num_kv_heads, head_dim], keys first."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.core.batch import Ints
from outrider.core.block_manager import BLOCK_SIZE
from outrider.models.config import CacheSpec, DeltaNetSpec, KVCacheSpec
from outrider.models.kv_cache import HiddenStateCache, KVCache, StateLayerCache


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
    def __init__(self, specs: Sequence[CacheSpec], num_blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._groups: list[Tensor] = []  # each [layers, slots, 2 * num_kv_heads, head_dim]
        super().__init__(specs, num_blocks)

    def copy_slots(self, sources: Ints, destinations: Ints) -> None:
        moves = sources != destinations
        read, written = _indices(sources[moves], self._device), _indices(destinations[moves], self._device)
        for group in self._groups:
            group[:, written] = group[:, read]

    def allocate_hidden_states(self, width: int) -> HiddenStateCache:
        return TorchHiddenStateCache(torch.empty(self.num_slots, width, device=self._device, dtype=torch.bfloat16))

    def _allocate_group(self, spec: KVCacheSpec, num_layers: int) -> Sequence[Tensor]:
        shape = (num_layers, self.num_slots, 2 * spec.num_kv_heads, spec.head_dim)
        self._groups.append(torch.empty(shape, device=self._device, dtype=self._dtype))
        return self._groups[-1].unbind()

    def _allocate_states(self, spec: DeltaNetSpec, num_layers: int) -> Sequence[StateLayerCache]:
        inputs = torch.zeros(num_layers, self.num_slots, spec.input_width, device=self._device, dtype=self._dtype)
        states = inputs.new_zeros(
            num_layers, 4, spec.num_value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32
        )
        window_pages = torch.arange(self.num_slots // BLOCK_SIZE, device=inputs.device)
        state_pages = torch.zeros_like(window_pages)
        self._groups.append(inputs)
        return [StateLayerCache(*own, window_pages, state_pages) for own in zip(inputs, states, strict=True)]
