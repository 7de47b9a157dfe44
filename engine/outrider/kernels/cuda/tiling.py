"""How attention is cut into programs: tiles of queries, and splits of their contexts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from triton import cdiv, next_power_of_2

from outrider.models.config import LayerSpec

MIN_SPLIT = 128  # slots
FIXED_SPLIT = 512  # positions, where the kernels are batch-invariant
MIN_PREFILL_PASS = 128  # tokens; a smaller pass is not worth a second launch in each layer
_KEY_TILE_BYTES = 16 << 10
_PROGRAMS_PER_PROCESSOR = 8


class Tile(NamedTuple):
    """A program takes whole tokens of one sequence, with all the query heads of one KV head."""

    num_queries: int
    num_tokens: int
    num_warps: int
    extra_splits: int  # over all tiles of a pass, beyond the first split of each

    def count_parts(self, size: int) -> int:
        """Returns the most pairs of a token and a split. A tile that is split has at least one extra split in two."""
        return 2 * self.extra_splits * min(size, self.num_tokens)


@dataclass(frozen=True)
class Tiling:
    decode: Tile  # for a token or a tree
    prefill: Tile | None
    num_keys: int  # in a tile of keys: a power of two, up to the 64 bits of a tree mask's word
    split_size: int  # with 0, it follows the lengths in the pass

    @classmethod
    def choose(cls, layers: Sequence[LayerSpec], device: torch.device, dtype: torch.dtype, is_invariant: bool) -> Self:
        # All layers share one list of tasks, so one with smaller groups leaves some of a tile's queries unused.
        group = max(layer.num_heads // layer.num_kv_heads for layer in layers)
        head_bytes = next_power_of_2(max(layer.head_dim for layer in layers)) * dtype.itemsize
        num_keys = min(64, max(16, _KEY_TILE_BYTES // head_bytes))
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
        splits = cdiv(_PROGRAMS_PER_PROCESSOR * processors, max(layer.num_kv_heads for layer in layers))

        def create_tile(num_queries: int, extra_splits: int) -> Tile:
            num_queries = max(num_queries, next_power_of_2(group))
            return Tile(num_queries, num_queries // group, 8 if num_queries > 64 else 4, extra_splits)

        if is_invariant:  # tiles of two shapes would sum in two orders
            return cls(create_tile(num_keys, 2 * splits), None, num_keys, FIXED_SPLIT)
        return cls(create_tile(32, splits), create_tile(2 * num_keys, cdiv(splits, 4)), num_keys, 0)

    @property
    def min_prefill(self) -> int:
        """A sequence of so many tokens takes prefill tiles, in a pass that has them."""
        return 2 * self.decode.num_tokens + 1

    def count_tasks(self, size: int) -> list[tuple[Tile, int]]:
        """Returns the tiles that a pass of `size` tokens uses, each with a bound on its tasks."""
        counts = [(self.decode, size + self.decode.extra_splits)]
        if self.prefill and size >= MIN_PREFILL_PASS:
            num_tiles = size // self.min_prefill + size // self.prefill.num_tokens
            counts.append((self.prefill, num_tiles + self.prefill.extra_splits))
        return counts
