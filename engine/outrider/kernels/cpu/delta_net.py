"""Records a call of csrc/delta_net.c, with the details and the scratch memory that it needs."""

from dataclasses import astuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from outrider.kernels.cpu.memory import Arena, padded
from outrider.kernels.cpu.recording import Buffer, Recording
from outrider.models.config import DeltaNetSpec
from outrider.models.kv_cache import StateLayerCache
from outrider.models.ops import DeltaNetLayer

_CHUNK_STEPS = 32  # as in csrc/delta_net.h
_MAX_LEVELS = 16  # of states that a tree keeps at once. Only one of over 100,000 nodes could need more.


class _Workspace:
    """What one recording's calls point to. Its layers take turns with the scratch memory."""

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._arena = Arena()
        self._scratch: dict[DeltaNetSpec, Tensor] = {}
        self._constants: list[Tensor] = []

    def keep(self, constant: Tensor) -> Tensor:
        """Returns a contiguous, aligned copy."""
        self._constants.append(self._arena.zeros(tuple(constant.shape), constant.dtype))
        self._constants[-1].numpy()[:] = constant.numpy()  # torch would wake its own threads
        return self._constants[-1]

    def find_scratch(self, spec: DeltaNetSpec) -> Tensor:
        """Each thread's row holds a chunk of prepared tokens, then the levels. No batch needs more."""
        if spec not in self._scratch:
            group = spec.num_value_heads // spec.num_key_heads
            columns = group * padded(spec.value_dim)
            tokens = (_CHUNK_STEPS + 1) * (2 * padded(spec.key_dim) + 2 * columns + padded(2 * group))
            states = _MAX_LEVELS * spec.key_dim * columns
            self._scratch[spec] = self._arena.zeros((self._num_threads, tokens + states), torch.float32)
        return self._scratch[spec]


_workspaces: WeakKeyDictionary[Recording, _Workspace] = WeakKeyDictionary()


def record_delta_net(recording: Recording, inputs: Buffer, layer: DeltaNetLayer, cache: StateLayerCache) -> Buffer:
    if recording not in _workspaces:
        _workspaces[recording] = _Workspace(recording.library.start_threads(1))  # the pool has its size already
    workspace, spec = _workspaces[recording], layer.spec
    weights = map(workspace.keep, (layer.taps, layer.decay_rates, layer.step_biases, layer.norm))
    scratch = workspace.find_scratch(spec)
    tensors = *weights, cache.inputs, cache.states, scratch
    details = workspace.keep(torch.tensor([*astuple(spec), *(each.data_ptr() for each in tensors), scratch.stride(0)]))
    maps = {"window_pages": cache.window_pages, "state_pages": cache.state_pages}
    output = recording.allocate(spec.num_value_heads * spec.value_dim)
    return recording.record("delta_net", inputs, output, details=details, epsilon=layer.norm_epsilon, **maps)
