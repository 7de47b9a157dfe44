"""The interface that a model is written against."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import torch

from outrider.core.batch import ForwardBatch
from outrider.models.config import ModelConfig
from outrider.sampling.sampler import Row

# Each back end has its own forms of these, which a model only passes along.
Rows: TypeAlias = Any
Weights: TypeAlias = Any


class Kernels(ABC):
    """The operations of one model, and its KV cache. The batch is an argument of `run`, never of a kernel.

    Weights are copied as they are prepared, so that none depends on its mapped file staying as it is.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.pause: Callable[[], None] = lambda: None  # called between the pieces of a large matrix, as it is prepared
        self.is_reused = True  # whether its forward pass will run often enough to be worth compiling

    def sharing_cache(self) -> Self:
        """Kernels for other weights of the same shapes, on this KV cache."""
        return copy.copy(self)

    def adopt_weights(self, twin: Self) -> bool:
        """Copies the weights of a `sharing_cache` twin over its own, if that is cheaper than to go on with the twin."""
        return False

    def sum_over_ranks(self, rows: Rows) -> Rows:
        """Under tensor parallelism, each rank has a term."""
        return rows

    def join_over_ranks(self, rows: Rows, width: int) -> Rows:
        """Under tensor parallelism, each rank has some columns."""
        return rows

    @abstractmethod
    def prepare_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None) -> Weights:
        """Projections of one input, stacked so that they take one product."""

    @abstractmethod
    def prepare_embedding(self, table: torch.Tensor) -> Weights: ...

    @abstractmethod
    def prepare_floats(self, values: torch.Tensor) -> Weights:
        """Norm weights and rotary tables, which stay in fp32."""

    @abstractmethod
    def allocate_cache(self, num_blocks: int) -> None: ...

    @abstractmethod
    def copy_cache_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Reads every source before it writes any destination."""

    @abstractmethod
    def create_table(self, width: int) -> torch.Tensor:
        """A row in bfloat16 for each slot of the cache. `embed` can read it too, with slots for tokens."""

    @abstractmethod
    def copy_table_rows(self, table: torch.Tensor, sources: Sequence[int], destinations: Sequence[int]) -> None: ...

    @abstractmethod
    def read_table(self, table: torch.Tensor, slots: Sequence[int]) -> torch.Tensor:
        """A copy, on the CPU."""

    @abstractmethod
    def run(self, forward: Callable[[], Rows], batch: ForwardBatch) -> Sequence[Row]:
        """Runs `forward`, which must make the same calls each time. The result is valid until the next run."""

    @abstractmethod
    def embed(self, table: Weights) -> Rows: ...

    @abstractmethod
    def keep(self, rows: Rows, table: torch.Tensor) -> None:
        """Stores the rows at their cache slots."""

    @abstractmethod
    def recall(self, table: torch.Tensor) -> Rows:
        """What the table holds at the rows' cache slots."""

    @abstractmethod
    def join(self, rows: Rows, other: Rows) -> Rows:
        """Side by side."""

    @abstractmethod
    def linear(self, rows: Rows, matrix: Weights) -> Rows: ...

    @abstractmethod
    def add(self, rows: Rows, other: Rows) -> Rows: ...

    @abstractmethod
    def rms_norm(self, rows: Rows, weight: Weights) -> Rows: ...

    @abstractmethod
    def gated_silu(self, gate_and_value: Rows) -> Rows: ...

    @abstractmethod
    def head_norm(self, qkv: Rows, weight: Weights) -> None:
        """Normalises each query and key head, in place."""

    @abstractmethod
    def rotate(self, qkv: Rows, table: Weights) -> None:
        """Applies RoPE to the query and key heads, in place."""

    @abstractmethod
    def attention(self, qkv: Rows, layer: int) -> Rows:
        """Stores the rows' keys and values in the cache, then attends under the batch's mask."""

    @abstractmethod
    def keep_logit_rows(self, rows: Rows) -> Rows: ...
