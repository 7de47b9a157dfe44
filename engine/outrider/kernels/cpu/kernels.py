"""The native CPU back end. A model's kernel calls are recorded once; each pass then replays them in one C call."""

import ctypes
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from outrider.core.batch import ForwardBatch
from outrider.core.block_manager import BLOCK_SIZE
from outrider.kernels.cpu.library import CBatch, CCall, Library
from outrider.kernels.cpu.packing import Arena, PackedMatrix, pack_matrix, padded
from outrider.models.config import ModelConfig
from outrider.models.ops import Kernels
from outrider.sampling.sampler import Logits, Row, as_rows

_STAGING_MULTIPLE = 256  # CHUNK_DEPTH in csrc/tiles.h
_EXTENT_BLOCKS = 32  # as in csrc/attention.c


@dataclass(frozen=True)
class _Rows:
    """Stands for an activation while calls are recorded. Its buffer is reused once nothing refers to it."""

    buffer: Tensor
    width: int
    logit_rows_only: bool


class NativeKernels(Kernels):
    def __init__(self, config: ModelConfig, library: Library, threads: int, int8_weights: bool) -> None:
        super().__init__(config)
        self._library = library
        self._threads = library.start_threads(threads)
        self._int8_weights = int8_weights
        self._weights = Arena()
        self._max_rows = 0
        self._scores = np.empty((self._threads, library.tile_rows, 0), np.float32)

    def sharing_cache(self) -> Self:
        twin = super().sharing_cache()
        twin._weights, twin._max_rows = Arena(), 0
        return twin

    def prepare_matrix(self, parts: Sequence[Tensor], bias: Tensor | None) -> PackedMatrix:
        return pack_matrix(parts, bias, self._library.panel_width, self._int8_weights, self._weights, self.pause)

    def prepare_embedding(self, table: Tensor) -> Tensor:
        return self._weights.zeros(tuple(table.shape), torch.bfloat16).copy_(table)

    def prepare_floats(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def allocate_cache(self, num_blocks: int) -> None:
        # The layouts of csrc/attention.c. NumPy indexes them without waking torch's threads.
        blocks = (-(-num_blocks // _EXTENT_BLOCKS), self.config.num_layers, self.config.num_kv_heads, _EXTENT_BLOCKS)
        dim, panel = padded(self.config.head_dim), self._library.panel_width
        self._keys = Arena().zeros((*blocks, dim // 2, BLOCK_SIZE), torch.int32).numpy()
        self._values = Arena().zeros((*blocks, dim // panel, BLOCK_SIZE, panel), torch.int16).numpy()
        self._num_slots = num_blocks * BLOCK_SIZE
        self._max_rows = 0

    def copy_cache_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        shape = (len(self._keys), _EXTENT_BLOCKS, BLOCK_SIZE)
        from_extent, from_block, from_slot = np.unravel_index(sources, shape)
        to_extent, to_block, to_slot = np.unravel_index(destinations, shape)
        for cache in (self._keys, self._values):
            cache[to_extent, :, :, to_block, :, to_slot] = cache[from_extent, :, :, from_block, :, from_slot]

    def create_table(self, width: int) -> Tensor:
        return Arena().zeros((self._num_slots, width), torch.bfloat16)

    def copy_table_rows(self, table: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> None:
        rows = table.view(torch.int16).numpy()
        rows[destinations] = rows[sources]

    def read_table(self, table: Tensor, slots: Sequence[int]) -> Tensor:
        return torch.from_numpy(table.view(torch.int16).numpy()[slots]).view(torch.bfloat16)

    def run(self, forward: Callable[[], _Rows], batch: ForwardBatch) -> Sequence[Row]:
        if len(batch.tokens) > self._max_rows:
            self._record(forward, padded(len(batch.tokens), 512))
        # An odd number of cache lines apart, so that the rows of scores do not compete for one cache set.
        stride = padded(max(sequence.end_slot for sequence in batch.sequences), 1024) + 16
        if stride > self._scores.shape[2]:
            self._scores = np.empty((*self._scores.shape[:2], stride), np.float32)

        blocks, parents, sequences = array("q"), array("q"), array("q")
        row = 0
        for sequence in batch.sequences:
            rows = len(sequence.tokens)
            sequences.extend((row, rows, sequence.first_slot, sequence.tree_start, len(blocks), len(parents)))
            blocks.extend(sequence.blocks)
            parents.extend(sequence.tree_parents)
            row += rows
        per_row = [array("q", items) for items in (batch.tokens, batch.positions, batch.slot_mapping, batch.logit_rows)]
        addresses = [items.buffer_info()[0] for items in (*per_row, blocks, parents, sequences)]
        scratch = (self._scores.ctypes.data, self._scores.shape[2])
        self._library.replay(
            self._calls, CBatch(row, len(batch.logit_rows), len(batch.sequences), *addresses, *scratch)
        )
        return as_rows(self._logits[: len(batch.logit_rows)])

    def embed(self, table: Tensor) -> _Rows:
        output = self._new_rows(table.shape[1], logit_rows_only=False)
        return self._call("embed", output, output, weights=table)

    def keep(self, rows: _Rows, table: Tensor) -> None:
        self._call("keep", rows, rows, values=table)

    def recall(self, table: Tensor) -> _Rows:
        output = self._new_rows(table.shape[1], logit_rows_only=False)
        return self._call("recall", output, output, weights=table)

    def join(self, rows: _Rows, other: _Rows) -> _Rows:
        output = self._new_rows(rows.width + other.width, rows.logit_rows_only)
        return self._call("join", rows, output, other=other.buffer)

    def linear(self, rows: _Rows, matrix: PackedMatrix) -> _Rows:
        output = self._new_rows(matrix.num_columns, rows.logit_rows_only)
        staged = self._new_rows(padded(rows.width, _STAGING_MULTIPLE), rows.logit_rows_only)
        kernel = "linear_int8" if self._int8_weights else "linear_bf16"
        return self._call(kernel, rows, output, weights=matrix.panels, bias=matrix.bias, staging=staged.buffer)

    def add(self, rows: _Rows, other: _Rows) -> _Rows:
        return self._call("add", rows, self._new_rows(rows.width, rows.logit_rows_only), other=other.buffer)

    def rms_norm(self, rows: _Rows, weight: Tensor) -> _Rows:
        return self._call("rms_norm", rows, self._new_rows(rows.width, rows.logit_rows_only), weights=weight)

    def gated_silu(self, gate_and_value: _Rows) -> _Rows:
        output = self._new_rows(gate_and_value.width // 2, gate_and_value.logit_rows_only)
        return self._call("gated_silu", gate_and_value, output)

    def head_norm(self, qkv: _Rows, weight: Tensor) -> None:
        self._call("head_norm", qkv, qkv, weights=weight)

    def rotate(self, qkv: _Rows, table: Tensor) -> None:
        self._call("rotate", qkv, qkv, weights=table)

    def attention(self, qkv: _Rows, layer: int) -> _Rows:
        return self._call(
            "attention",
            qkv,
            self._new_rows(self.config.num_heads * self.config.head_dim, logit_rows_only=False),
            keys=self._keys[0, layer].ctypes.data,
            values=self._values[0, layer].ctypes.data,
            extent_size=self._values[0].size,
            window=self.config.windows[layer] or 0,
        )

    def keep_logit_rows(self, rows: _Rows) -> _Rows:
        return self._call("keep_logit_rows", rows, self._new_rows(rows.width, logit_rows_only=True))

    def _record(self, forward: Callable[[], _Rows], max_rows: int) -> None:
        self._max_rows = 0  # a recording that fails must not be replayed
        self._recorded_rows = max_rows
        self._activations = Arena()
        self._spare_buffers: defaultdict[int, list[Tensor]] = defaultdict(list)  # also what keeps them alive
        self._recorded: list[CCall] = []
        logits = forward()
        self._calls: ctypes.Array[CCall] = (CCall * len(self._recorded))(*self._recorded)
        self._logits: Logits = logits.buffer[:, : logits.width].numpy()
        self._max_rows = max_rows

    def _new_rows(self, width: int, logit_rows_only: bool) -> _Rows:
        spare = self._spare_buffers[padded(width)]
        buffer = spare.pop() if spare else self._activations.zeros((self._recorded_rows, padded(width)), torch.float32)
        rows = _Rows(buffer, width, logit_rows_only)
        weakref.finalize(rows, spare.append, buffer)
        return rows

    def _call(self, kernel: str, rows: _Rows, output: _Rows, **fields: Tensor | int | None) -> _Rows:
        call = CCall(
            kernel=self._library.kernel_address(kernel),
            input=rows.buffer.data_ptr(),
            output=output.buffer.data_ptr(),
            input_width=rows.width,
            output_width=output.width,
            logit_rows_only=output.logit_rows_only,
            num_heads=self.config.num_heads,
            num_kv_heads=self.config.num_kv_heads,
            head_dim=self.config.head_dim,
            epsilon=self.config.norm_epsilon,
            **{name: value.data_ptr() if isinstance(value, Tensor) else value for name, value in fields.items()},
        )
        self._recorded.append(call)
        return output
