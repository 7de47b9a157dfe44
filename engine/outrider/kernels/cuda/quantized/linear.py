"""A quantized matrix on the device, and how its product is cut into programs."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from outrider.kernels.cuda.quantized import kernels
from outrider.kernels.cuda.quantized.layout import TILE, Tiles

_PROGRAMS = 512  # four for each processor of an H100, since one alone would leave its memory idle
_MIN_SPLIT_TILES = 4  # fewer would not fill a program's pipeline
_MIN_UNSPLIT_PROGRAMS = 64  # with many rows, writing out each split's sums costs more than some idle processors do
_PIECE = 512


class Block(NamedTuple):
    """A program's part of the output."""

    rows: int
    features: int
    num_warps: int
    num_stages: int


_SMALL, _MEDIUM, _LARGE = Block(16, 64, 4, 4), Block(32, 64, 4, 4), Block(64, 64, 4, 3)
_WIDE = Block(128, 128, 8, 3)  # for Hopper: on Ampere it would spill registers


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    tiles: Tiles
    in_features: int
    dtype: torch.dtype  # of the products' operands, and of the output
    bias: Tensor | None = None

    @property
    def out_features(self) -> int:
        return self.tiles.headers.shape[2]

    def multiply(self, x: Tensor, *, one_block: bool = False) -> Tensor:
        """The matrix's shape alone fixes the order of a row's sum.

        With `one_block`, equal bits do not even rest on the tensor cores rounding alike in blocks of any size.
        """
        tiles, num_rows, out_features = self.tiles, len(x), self.out_features
        output = x.new_empty(num_rows, out_features, dtype=self.dtype)
        if not num_rows:
            return output
        x = self._reorder(x.to(self.dtype).contiguous())
        split_tiles = max(
            _MIN_SPLIT_TILES, cdiv(len(tiles.codes), cdiv(_PROGRAMS, cdiv(out_features, _SMALL.features)))
        )
        num_splits = cdiv(len(tiles.codes), split_tiles)
        block = _choose_block(_LARGE.rows if one_block else num_rows, self.dtype, x.device)
        grid = cdiv(num_rows, block.rows), cdiv(out_features, block.features)
        adds_splits = num_splits == 1 or (num_rows > _LARGE.rows and grid[0] * grid[1] >= _MIN_UNSPLIT_PROGRAMS)
        parts = output if adds_splits else x.new_empty(num_splits, num_rows, out_features, dtype=torch.float32)
        kernels.multiply_quantized[(*grid, 1 if adds_splits else num_splits)](
            x,
            tiles.codes,
            tiles.high_bits,
            tiles.headers,
            self.bias if adds_splits else None,
            parts,
            num_rows,
            x.shape[1],
            out_features,
            split_tiles,
            ROWS=block.rows,
            FEATURES=block.features,
            ADDS_SPLITS=adds_splits,
            **tiles.layout.constants,
            num_warps=block.num_warps,
            num_stages=block.num_stages,
            enable_fp_fusion=True,  # the only product that is added to is exact, so this changes no bit
        )
        if not adds_splits:
            launch = kernels.add_splits[num_rows, cdiv(out_features, _PIECE)]
            launch(parts, self.bias, output, num_rows, out_features, num_splits, _PIECE)
        return output

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns these rows of the matrix, in float32."""
        layout, *tensors, input_order = self.tiles
        allocate = tokens.new_empty if input_order is None else tokens.new_zeros  # an order may leave features out
        output = allocate(len(tokens), self.in_features, dtype=torch.float32)
        kernels.embed_quantized[len(tokens), len(self.tiles.codes)](
            tokens, *tensors, input_order, output, self.in_features, self.out_features, **layout.constants, num_warps=1
        )
        return output

    def _reorder(self, x: Tensor) -> Tensor:
        if self.tiles.input_order is None:
            return x
        width = len(self.tiles.codes) * TILE
        output = x.new_empty(len(x), width)
        launch = kernels.reorder_inputs[len(x), cdiv(width, _PIECE)]
        launch(x, self.tiles.input_order, output, self.in_features, width, _PIECE)
        return output


def _choose_block(num_rows: int, dtype: torch.dtype, device: torch.device) -> Block:
    """Each limit is the size of a CUDA graph, so capturing the graphs compiles every block that a step can need."""
    if num_rows <= _SMALL.rows or dtype == torch.float32:  # which has no tensor cores, and twice the bytes
        return _SMALL
    if num_rows <= _MEDIUM.rows:
        return _MEDIUM
    return _WIDE if num_rows > _LARGE.rows and is_hopper(device) else _LARGE


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
