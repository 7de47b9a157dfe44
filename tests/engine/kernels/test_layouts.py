"""The native matrix product and embedding in each layout, against the dequantized weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import CODES, WeightFormat
from tests.engine.emulation.builds import EMULATED, every_build
from tests.engine.rig import create_backend, native_backends
from tests.quantized import K_FORMATS, random_weight

WITH_ZEROS = (WeightFormat.UINT4, WeightFormat.UINT8)
LAYOUTS = [(each, None) for each in CODES if each not in (*WITH_ZEROS, WeightFormat.FP8)]
LAYOUTS += [(each, size) for each in WITH_ZEROS for size in (32, 64, 128, 512)]
all_builds = pytest.mark.parametrize("backend", every_build())
slow_builds = pytest.mark.parametrize("backend", every_build(full=EMULATED))
all_layouts = pytest.mark.parametrize(("weight_format", "group_size"), LAYOUTS)


def run(backend, forward, tokens):
    native = create_backend(backend)
    compiled = native.compile(lambda batch: forward(native.create_kernels(), batch), (), None)
    sequence = SequenceInput(tokens, 0, range(len(tokens)), len(tokens))
    return torch.tensor(compiled(ForwardBatch.of([sequence])))


def multiply(backend, inputs, *parts):
    """The inputs must be exact in bfloat16."""
    packer = create_backend(backend).create_packer()
    table, matrix = packer.pack_embedding(LinearWeight.dense(inputs)), packer.pack_linear(parts)
    return run(backend, lambda ops, batch: ops.linear(ops.embed(batch, table), matrix), range(len(inputs)))


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16().float()


def draw_exact(rows, width):
    """Rounding these to int8 loses nothing, in groups of any size, and no two rows have the same scale."""
    values = (draw(rows, width) * 50).round().clamp(-127, 127)
    values[:, ::32] = 127
    return values * 2.0 ** -torch.arange(rows)[:, None].remainder(20)


def assert_close(actual, inputs, weight):
    values = weight.dequantize().data.double()
    expected = inputs.double() @ values.T + (0 if weight.bias is None else weight.bias)
    assert ((actual - expected).abs() <= 1e-6 * (inputs.abs().double() @ values.abs().T + expected.abs())).all()


@all_builds
@all_layouts
@pytest.mark.parametrize("width", [512, 300])
def test_an_embedding_gives_the_dequantized_values(backend, weight_format, group_size, width):
    weight = random_weight(weight_format, 70, width, group_size)
    table = create_backend(backend).create_packer().pack_embedding(weight)
    assert torch.equal(run(backend, lambda ops, batch: ops.embed(batch, table), range(70)), weight.dequantize().data)


@all_builds
@all_layouts
def test_the_product_uses_the_weights_own_values(backend, weight_format, group_size):
    inputs = draw_exact(30, 620)
    parts = [random_weight(weight_format, count, 620, group_size, seed=count) for count in (64, 7, 33)]
    parts = [replace(part, bias=draw(part.out_features)) for part in parts]
    for stacked in (parts, parts[::2]):
        outputs = multiply(backend, inputs, *stacked).split([part.out_features for part in stacked], 1)
        for output, part in zip(outputs, stacked, strict=True):
            assert_close(output, inputs, part)


@all_builds
@all_layouts
def test_the_largest_products_do_not_overflow(backend, weight_format, group_size):
    weight = random_weight(weight_format, 32, 512, group_size)
    weight.data[:8], weight.data[8:16], weight.data[16:20] = (1 << CODES[weight_format].bits) - 1, 0, 7
    if weight_format in K_FORMATS:
        weight.scales[:16] = 63 if weight.mins is not None else -128
    if weight.mins is not None:
        weight.mins[8:16] = 63
    inputs = torch.tensor([[127.0], [-127.0]]).expand(2, 512)
    assert_close(multiply(backend, inputs, weight), inputs, weight)


@slow_builds
@all_layouts
def test_a_row_has_the_same_bits_among_any_others(backend, weight_format, group_size):
    weight, inputs = random_weight(weight_format, 40, 620, group_size), draw(300, 620)
    inputs[1] = 0
    together, expected = multiply(backend, inputs, weight), inputs @ weight.dequantize().data.T
    assert 0 < (together - expected).norm() / expected.norm() < 0.01
    for count in (*range(1, 14), 25):
        rows = slice(count**2 % 290, count**2 % 290 + count)
        np.testing.assert_array_equal(multiply(backend, inputs[rows], weight), together[rows])


@all_builds
@pytest.mark.parametrize("weight_format", [WeightFormat.UINT4, WeightFormat.Q4_K])
def test_codes_may_be_in_another_order_than_the_inputs(backend, weight_format):
    order = pad(torch.arange(500), (0, 12), value=-1)[torch.randperm(512, generator=torch.Generator().manual_seed(0))]
    weight = replace(random_weight(weight_format, 40, 500), input_order=order)
    inputs = draw(5, 500).sign() * 127
    assert_close(multiply(backend, inputs, weight), inputs, weight)


@native_backends
def test_a_format_without_a_layout_is_not_supported(backend):
    assert not create_backend(backend).supports(WeightFormat.FP8, 128)
    assert not create_backend(backend).supports(WeightFormat.UINT4, 16)
