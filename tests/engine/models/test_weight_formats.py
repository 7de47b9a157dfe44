"""Each matrix has its own format, and a back end without a kernel for one runs it dequantized."""

import numpy as np
import pytest
import torch

from outrider.core.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint
from outrider.models.linear_weight import LinearWeight
from outrider.models.quantizers import quantize_int8
from outrider.runner.model_runner import LocalModelRunner
from tests import tiny
from tests.engine.rig import NATIVE, create_backend


class PartlyInt8(Checkpoint):
    """As a file would be that stores some matrices in int8."""

    def __init__(self, folder, *endings):
        super().__init__(folder)
        self._endings = endings

    def read_linear(self, module, *sizes):
        weight = super().read_linear(module, *sizes)
        return quantize_int8(weight) if module.endswith(self._endings) else weight


def compute_logits(weights, backend):
    runner = LocalModelRunner(weights, create_backend(backend), 2, 32)
    return np.array(runner.execute([SequenceInput(range(20), 0, [0, 1], 20)])[0])


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(3, 64), (5, 70), (2500, 130)])
def test_int8_is_within_half_a_step_of_each_weight_and_leaves_the_original_alone(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    original = matrix.clone()
    rounded = quantize_int8(LinearWeight.dense(matrix))
    steps = rounded.scales.float()[..., None].expand(rounded.data.shape).flatten(1)[:, : shape[1]]
    assert ((rounded.dequantize().data - matrix).abs() <= steps * 0.51).all()
    assert ((rounded.data.int() - 128).abs().amax(2) >= 126).all()
    assert torch.equal(matrix, original)


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("endings", [("k_proj",), ("q_proj", "up_proj", "lm_head")], ids=",".join)
def test_fused_projections_may_differ_in_format(tmp_path, backend, endings):
    folder = tiny.write_checkpoint(tmp_path, "qwen2", hidden_size=72, intermediate_size=100)
    dequantized, dense = (
        compute_logits(source, "torch") for source in (PartlyInt8(folder, *endings), Checkpoint(folder))
    )
    assert 1e-4 < distance(dequantized, dense) < 0.03
    mixed = compute_logits(PartlyInt8(folder, *endings), backend)
    assert distance(mixed, dequantized) < 0.04
    assert not np.array_equal(mixed, compute_logits(Checkpoint(folder), backend))
