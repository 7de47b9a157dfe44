"""The Triton back end's KV cache. It has the torch back end's layout, and a block and a page more for padding."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.core.page_pool import PoolSize
from outrider.kernels.cuda.moves import move_slots
from outrider.kernels.reference.kv_cache import TorchHiddenStateCache, TorchKVCache, upload
from outrider.models.config import CacheSpec
from outrider.models.kv_cache import HiddenStateCache


class _SlotMover:
    def __init__(self, layers: Sequence[tuple[Tensor, Tensor | None]], device: torch.device) -> None:
        """Each layer is [slots, ...], with any map to its pages. They must outlive this."""
        table = [
            (layer.data_ptr(), layer.stride(0) * layer.itemsize // 2, 0 if pages is None else pages.data_ptr())
            for layer, pages in layers
        ]
        self._layers = upload(np.array(table, np.int64), device)

    def __call__(self, sources: Tensor, destinations: Tensor) -> None:
        (num_sequences, num_moves), num_layers = sources.shape, self._layers.shape[0]
        if num_sequences and num_moves and num_layers:
            move_slots[num_sequences, num_layers](
                self._layers, sources.contiguous(), destinations.contiguous(), num_moves
            )


class TritonHiddenStateCache(TorchHiddenStateCache):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._move = _SlotMover([(tensor, None)], tensor.device)

    def copy_slots(self, sources: Tensor, destinations: Tensor) -> None:  # type: ignore[override]
        self._move(sources, destinations)


class TritonKVCache(TorchKVCache):
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        num_blocks: int,
        pools: PoolSize | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(specs, num_blocks + 1, pools and pools._replace(num_pages=pools.num_pages + 1), device, dtype)
        self.window_pages[-1] = self._num_pages - 1
        self._movers: dict[tuple[HiddenStateCache, ...], _SlotMover] = {}
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def copy_slots(self, sources: Tensor, destinations: Tensor) -> None:  # type: ignore[override]
        self.copy_slots_with((), sources, destinations)

    def copy_slots_with(self, states: Collection[HiddenStateCache], sources: Tensor, destinations: Tensor) -> None:
        if (key := tuple(states)) not in self._movers:
            layers = [(layer, pages) for group, pages in self._groups for layer in group]
            self._movers[key] = _SlotMover([*layers, *((each.tensor, None) for each in states)], self._device)
        self._movers[key](sources, destinations)

    def read_states(self, states: Collection[HiddenStateCache], slots: Sequence[int]) -> Sequence[Tensor]:
        """On a stream of its own, so that it does not wait for the step that is queued."""
        with torch.cuda.stream(self._side_stream):
            indices = upload(np.array(slots, np.int64), self._device)
            return torch.stack([each.tensor.index_select(0, indices) for each in states]).cpu().unbind()

    def allocate_hidden_states(self, width: int) -> HiddenStateCache:
        """With zeros, because padding tokens read slots that nothing has written."""
        return TritonHiddenStateCache(torch.zeros(self.num_slots, width, device=self._device, dtype=torch.bfloat16))
