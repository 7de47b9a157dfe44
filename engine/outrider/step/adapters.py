"""Tells a pass of the target which LoRA adapter each sequence uses."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider.core.batch import Array, ForwardBatch
from outrider.step.kernels import StepKernels, as_ints


class _Adapters(NamedTuple):
    numbers: Array


def with_adapters(batch: ForwardBatch, numbers: Sequence[int], kernels: StepKernels) -> ForwardBatch:
    if not any(numbers):
        return batch
    return batch._replace(adapters=kernels.upload(_Adapters(as_ints(numbers))).device.numbers)
