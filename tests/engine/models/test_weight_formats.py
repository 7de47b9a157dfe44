"""Each matrix has its own format, and a back end without a kernel for one runs it dequantized."""

import re
from dataclasses import replace
from math import prod
from unittest import mock

import numpy as np
import pytest
import torch

from outrider.core.batch import SequenceInput
from outrider.kernels.cpu.memory import Arena
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import Decoder
from outrider.models.linear_weight import LinearWeight
from outrider.models.quantizers import quantize
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, Shard
from outrider.models.weight_format import CODES, MatrixHeader, WeightFormat
from outrider.models.weight_loader import WeightLoader
from outrider.runner.footprint import count_weight_bytes, describe_weights
from outrider.runner.model_runner import LocalModelRunner
from tests import tiny
from tests.engine.rig import NATIVE, create_backend, native_backends
from tests.quantized import random_weight


class PartlyInt8(Checkpoint):
    """As a file would be that stores some matrices in int8."""

    def __init__(self, folder, *endings):
        super().__init__(folder)
        self._endings = endings

    def read_linear(self, module, *sizes):
        weight = super().read_linear(module, *sizes)
        return quantize(weight, WeightFormat.INT8) if module.endswith(self._endings) else weight


def compute_logits(weights, backend):
    runner = LocalModelRunner(weights, create_backend(backend), 2, 32)
    return np.array(runner.execute([SequenceInput(range(20), 0, [0, 1], 20)])[0])


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(3, 64), (5, 70), (2500, 130)])
def test_int8_is_within_half_a_step_of_each_weight_and_leaves_the_original_alone(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    original = matrix.clone()
    rounded = quantize(LinearWeight.dense(matrix), WeightFormat.INT8)
    steps = rounded.scales.float()[..., None].expand(rounded.data.shape).flatten(1)[:, : shape[1]]
    assert ((rounded.dequantize().data - matrix).abs() <= steps * 0.51).all()
    assert ((rounded.data.int() - 128).abs().amax(2) >= 126).all()
    assert torch.equal(matrix, original)


@pytest.mark.parametrize(("rounding", "width"), [(WeightFormat.Q4_K, 512), (WeightFormat.UINT4, 70)])
def test_int4_errs_no_more_than_16_levels_must(rounding, width):
    matrix = 0.02 * torch.randn(3000, width, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1], matrix[2], matrix[3, 0] = 0, matrix[1].abs(), -matrix[2].abs(), 50
    original, rounded = matrix.clone(), quantize(LinearWeight.dense(matrix), rounding)
    errors = rounded.dequantize().data - matrix
    # 32 normal values span about 4.1 deviations, and rounding errs by a step over the root of 12.
    assert errors[4:].std() < 1.05 * 0.02 * 4.14 / 15 / 12**0.5
    assert not errors[0].any()
    assert errors[1:3].abs().max() < 0.004
    assert errors[3, 32:].abs().max() < 0.03
    assert rounded.data.max() == 15
    assert torch.equal(matrix, original)


@pytest.mark.parametrize("weight_format", CODES)
def test_ranks_cut_a_quantized_matrix_anywhere_and_change_no_value(weight_format):
    plain = [random_weight(weight_format, 10, 700, size) for size in (128, 700)]
    order = torch.randperm(plain[0].data[0].numel(), generator=torch.Generator().manual_seed(0))
    for weight in (*plain, replace(plain[0], input_order=torch.where(order < 700, order, -1))):
        whole = weight.dequantize().data
        for size in (2, 3):
            shards = [Shard(rank, size) for rank in range(size)]
            for split in (COLUMN_PARALLEL, ROW_PARALLEL):
                parts = torch.cat([shard.narrow_weight(weight, split).dequantize().data for shard in shards], split)
                assert torch.equal(parts[:10, :700], whole)
                assert parts.count_nonzero() == whole.count_nonzero()


@native_backends
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    ("quantization", "described"),
    [(None, "bfloat16"), (WeightFormat.INT8, r"int8 \d+%, bfloat16 \d+%"), (WeightFormat.Q4_K, r"int4 \d+%, .*int8.*")],
)
def test_the_memory_that_is_planned_is_what_the_weights_take(tmp_path, backend, is_tied, quantization, described):
    sizes = {"hidden_size": 256, "intermediate_size": 320, "head_dim": 64, "vocab_size": 320}
    checkpoint = Checkpoint(tiny.write_checkpoint(tmp_path, "llama", tie_word_embeddings=is_tied, **sizes))
    with mock.patch.object(Arena, "zeros", autospec=True, side_effect=Arena.zeros) as allocate:
        Decoder(
            checkpoint.config,
            WeightLoader(checkpoint, create_backend(backend).create_packer(), 8, quantization),
            shares_embedding=is_tied,
        )
    taken = sum(prod(shape) * dtype.itemsize for (_, shape, dtype), _ in allocate.call_args_list)
    assert count_weight_bytes(checkpoint, create_backend(backend), quantization) == taken
    assert re.fullmatch(described, describe_weights(checkpoint, create_backend(backend), quantization))


@native_backends
def test_a_matrix_that_is_rounded_again_is_described_so(backend):
    stored = mock.Mock(matrices={"down_proj": MatrixHeader(64, 96, WeightFormat.UINT4, 16, "GPTQ 4-bit")})
    assert describe_weights(stored, create_backend(backend), WeightFormat.Q4_K) == "GPTQ 4-bit rounded to int4"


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
