"""The decoder with adapters. Its blocks are the usual ones: only the operations that they are given differ."""

from typing import Any, cast

from outrider.models.blocks.basic import project
from outrider.models.decoder import Decoder
from outrider.models.lora.loader import AdaptedMatrix
from outrider.models.ops import Activations, BatchMetadata, Kernels
from outrider.models.weights import Packed


class AdaptedDecoder(Decoder):
    """It takes the loader that `adapt_loader` returns."""

    def forward(self, ops: Kernels, *arguments: Any) -> Activations:
        *_, batch = arguments
        return super().forward(cast(Kernels, _AdaptedPass(ops, batch)), *arguments)


class _AdaptedPass:
    """The kernels of one forward pass, whose projections add each token's own adapter."""

    def __init__(self, ops: Kernels, batch: BatchMetadata) -> None:
        self._ops, self._batch = ops, batch
        self._logit_rows_only = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Activations, weight: Packed) -> Activations:
        if not isinstance(weight, AdaptedMatrix):
            return self._ops.linear(x, weight)
        output = project(self._ops, x, weight.base)
        return self._ops.add_lora(self._batch, x, output, weight.stack, logit_rows_only=self._logit_rows_only)

    def select_logit_rows(self, batch: BatchMetadata, x: Activations) -> Activations:
        """Every later projection of the pass is of these tokens alone."""
        self._logit_rows_only = True
        return self._ops.select_logit_rows(batch, x)
