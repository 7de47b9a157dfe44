"""The decoder's operations whose sums would otherwise depend on the batch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from triton import cdiv

from outrider.kernels.cuda import attention
from outrider.kernels.cuda.invariant.attention import attend_by_position
from outrider.kernels.cuda.invariant.matmul import multiply
from outrider.kernels.cuda.kernels import TritonKernels
from outrider.kernels.cuda.moe.mixture import mix_experts
from outrider.kernels.cuda.quantized.linear import QuantizedLinear
from outrider.kernels.cuda.tiling import Tiling
from outrider.kernels.reference.packing import DenseLinear, TorchLinear
from outrider.models.ops import MoeLayer

_ROWS = 64
_MANY_FEATURES = 16384  # from here on, wider tiles still give every processor one
_WEIGHT_TILE_BYTES = 16 << 10


class InvariantKernels(TritonKernels):
    def multiply(self, x: Tensor, weight: TorchLinear) -> Tensor:
        """The tile follows the weight's shape, and never the number of tokens."""
        if isinstance(weight, QuantizedLinear):
            return weight.multiply(x, one_block=True)
        assert isinstance(weight, DenseLinear)
        num_rows, (out_features, in_features) = x.shape[0], weight.matrix.shape
        columns = 128 if out_features >= _MANY_FEATURES else 64
        output = weight.matrix.new_empty(num_rows, out_features)
        if num_rows:
            multiply[cdiv(num_rows, _ROWS), cdiv(out_features, columns)](
                x.to(self._dtype).contiguous(),
                weight.matrix,
                weight.bias,
                output,
                num_rows,
                IN_FEATURES=in_features,
                OUT_FEATURES=out_features,
                ROWS=_ROWS,
                COLUMNS=columns,
                TERMS=_WEIGHT_TILE_BYTES // (columns * self._dtype.itemsize),
                num_stages=3,
            )
        return output

    def moe(self, x: Tensor, router_logits: Tensor, layer: MoeLayer) -> Tensor:
        return mix_experts(self, x, router_logits, layer, one_block=True)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Adds in the order of the ranks. NCCL's order depends on the size of the message, and on the place in it."""
        if self._num_ranks == 1:
            return x
        terms = [torch.empty_like(x) for _ in range(self._num_ranks)]
        dist.all_gather(terms, x)
        total = terms[0].float()
        for term in terms[1:]:
            total += term
        return total.to(x.dtype)

    # Either kernel may merge a token's splits, so neither may fuse a multiplication into an addition.

    def _attend(
        self, grid: tuple[int, int], tiling: Tiling, extra_stages: int, *arguments: Any, **options: Any
    ) -> None:
        # Keys are three loads away from the loop's index, and each of the four loads takes a stage.
        options |= {"SPLIT_SIZE": tiling.split_size, "num_stages": 5 + extra_stages, "enable_fp_fusion": False}
        attend_by_position[grid](*arguments, **options)

    def _combine(self, grid: tuple[int, int], *arguments: Any, **options: Any) -> None:
        attention.combine[grid](*arguments, **options, AT_ONCE=1, enable_fp_fusion=False)
