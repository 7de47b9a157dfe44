"""Memory for the kernels' results, which they fill whole, and for their working."""

import torch
from torch import Tensor

from outrider.core.batch import SequenceField
from outrider.step.records import Accepted
from outrider.step.trees import FloatField, IntField, TreeBatch

_NUM_INTS, _NUM_FLOATS, _SEQUENCE_SIZE = len(IntField), len(FloatField), len(SequenceField)
_MAX_BATCHES = 128  # shapes of a forward pass whose arrays are kept


def cdiv(count: int, size: int) -> int:
    """As Triton's, which takes microseconds."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    return max(2, 1 << (count - 1).bit_length())


class Workspace:
    def __init__(self, device: torch.device, num_rows: int) -> None:
        self.device = device
        self.indices = torch.arange(num_rows, device=device)
        self._scratch: dict[str, tuple[int, Tensor]] = {}
        self._batches: dict[tuple[int, int, int], tuple[Tensor, ...]] = {}

    def optional(self, array: Tensor | None) -> tuple[Tensor, int]:
        """Returns an array and whether to read it, since passing None would compile another kernel."""
        return (self.indices, 0) if array is None else (array, 1)

    def borrow(self, name: str, size: int) -> Tensor:
        """Returns working memory that lasts until the next operation. It holds integers, unless it is "floats"."""
        if self._scratch.get(name, (-1,))[0] < size:
            dtype = torch.float32 if name == "floats" else torch.int64
            self._scratch[name] = 2 * size, self.empty(2 * size + 1, dtype=dtype)
        return self._scratch[name][1]

    def borrow_batch(self, num_sequences: int, num_tokens: int, num_logits: int) -> tuple[Tensor, ...]:
        """Returns the `output` of `batches.pack`, and then its seven parts. They last until the next call."""
        if (shape := (num_sequences, num_tokens, num_logits)) not in self._batches:
            if len(self._batches) == _MAX_BATCHES:
                self._batches.clear()
            sizes = [num_tokens] * 4 + [num_logits, num_sequences * _SEQUENCE_SIZE, 2 * (num_sequences + num_logits)]
            output = self.empty(sum(sizes))
            *parts, table, origins = output.split_with_sizes(sizes)
            self._batches[shape] = output, *parts, table.view(num_sequences, _SEQUENCE_SIZE), origins
        return self._batches[shape]

    def empty(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def allocate_trees(self, indices: Tensor, count: int, capacity: int, width: int, max_depth: int) -> TreeBatch:
        floats = self.empty(_NUM_FLOATS, count, capacity, dtype=torch.float32)
        return TreeBatch(
            indices, self.empty(_NUM_INTS, count, capacity), floats, self.empty(count), width, int(max_depth)
        )

    def allocate_accepted(self, count: int, path_size: int, max_top: int, width: int) -> Accepted:
        top_shape = count, path_size, max(0, max_top)
        return Accepted(
            counts=self.empty(count),
            tokens=self.empty(count, path_size),
            logprobs=self.empty(count, path_size, dtype=torch.float32),
            top_ids=self.empty(*top_shape),
            top_logprobs=self.empty(*top_shape, dtype=torch.float32),
            is_broken=self.empty(count),
            predictions=self.empty(count, width),
        )
