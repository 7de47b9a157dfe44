"""The kernels of quantized matrices, against `LinearWeight.dequantize`."""

from dataclasses import replace

import pytest
import torch

from outrider import StartupError
from outrider.kernels.cuda import packing
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.cuda.quantized import linear
from outrider.kernels.cuda.quantized.layout import cut_into_tiles
from outrider.models.linear_weight import LinearWeight
from outrider.models.sharding import ROW_PARALLEL, Shard
from outrider.models.weight_format import CODES, WeightFormat
from tests.gpu.rig import DEVICE, HALF_TYPES, round_rows_alike
from tests.quantized import random_weight

FORMATS = pytest.mark.parametrize("weight_format", CODES)


def create_packer(dtype=torch.float32):
    return TritonBackend(DEVICE, dtype, 1).create_packer()


def random_inputs(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def shuffle(weight):
    """As desc_act does. Some codes multiply no input, and some inputs have no code."""
    order = torch.randperm(weight.data[0].numel(), generator=torch.Generator().manual_seed(2))
    return replace(weight, input_order=torch.where((order < weight.in_features) & (order % 7 > 0), order, -1))


def count_bytes(tiles):
    return sum(each.nbytes for each in tiles[1:] if each is not None)


def assert_matches(*parts, dtype=torch.float32):
    """The weights must have exactly their values, and a product may differ only by the rounding of its sums."""
    packed = create_packer(dtype).pack_linear(parts)
    matrix = torch.cat([part.dequantize().data for part in parts])
    tokens = torch.tensor([len(matrix) - 1, 1])
    assert packed.embed(tokens.to(DEVICE)).cpu().equal(matrix[tokens])
    x = random_inputs(3, matrix.shape[1]).to(dtype)
    expected = x.double() @ matrix.to(dtype).double().T
    if parts[0].bias is not None:
        expected += torch.cat([part.bias for part in parts]).to(dtype)
    tolerance = max(2e-6, torch.finfo(dtype).eps) * float(expected.abs().max())
    torch.testing.assert_close(packed.multiply(x.to(DEVICE)).cpu().double(), expected, rtol=0, atol=tolerance)


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES])
def test_stacked_parts_with_biases_and_partial_groups_blocks_and_tiles(weight_format, dtype):
    sizes = enumerate((50, 21))
    parts = [
        replace(random_weight(weight_format, size, 300, seed=seed), bias=random_inputs(size)) for seed, size in sizes
    ]
    assert_matches(*parts, dtype=dtype)


@pytest.mark.parametrize("weight_format", [WeightFormat.FP8, WeightFormat.MXFP4])
def test_every_float_code_has_its_value_with_the_subnormal_ones(weight_format):
    weight = random_weight(weight_format, 2, 256)
    codes = torch.arange(256).to(torch.uint8) & (1 << CODES[weight_format].bits) - 1
    weight.data[1] = torch.where(codes & 127 == 127, 0, codes).view_as(weight.data[1])
    assert_matches(weight)


@pytest.mark.matrix
@pytest.mark.parametrize("weight_format", [WeightFormat.UINT4, WeightFormat.UINT8, WeightFormat.FP8])
@pytest.mark.parametrize("group_size", [8, 16, 24, 32, 64, 192, 256, 333])
@pytest.mark.parametrize("scale_type", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("reorder", [shuffle, lambda weight: weight], ids=["desc_act", "in order"])
def test_a_file_chooses_the_groups_the_scales_type_and_the_order(weight_format, group_size, scale_type, reorder):
    weight = random_weight(weight_format, 5, 333, group_size)
    assert_matches(reorder(replace(weight, scales=weight.scales.to(scale_type))))


@pytest.mark.parametrize("weight_format", [WeightFormat.Q5_K, WeightFormat.Q4_0, WeightFormat.UINT4])
def test_a_ranks_inputs_may_start_within_a_group_be_padded_or_be_none(weight_format):
    weight = random_weight(weight_format, 5, 601)
    for shard in (Shard(0, 2), Shard(1, 2), Shard(399, 400)):
        assert_matches(shard.narrow_weight(weight, ROW_PARALLEL))
    # Its codes fill whole tiles, and its padding would start another.
    assert_matches(weight.select_inputs(slice(0, 128), 1))


@pytest.mark.matrix
@pytest.mark.parametrize("weight_format", [WeightFormat.Q4_K, WeightFormat.FP8])
@pytest.mark.parametrize("one_block", [False, True])
def test_a_row_has_the_same_bits_in_any_block_whoever_adds_the_splits(weight_format, one_block, monkeypatch):
    """The output is in float32, so that rounding to the model's type hides no difference."""
    monkeypatch.setattr(linear, "_MIN_SPLIT_TILES", 2)
    monkeypatch.setattr(linear, "_MIN_UNSPLIT_PROGRAMS", 2)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(linear, "is_hopper", lambda device: True)
    weight = replace(random_weight(weight_format, 48, 640), bias=random_inputs(48))
    packed, x = create_packer(HALF_TYPES[-1]).pack_linear([weight]), random_inputs(130, 640).to(DEVICE)
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(
        torch.Tensor,
        "new_empty",
        lambda x, *shape, dtype=None, **named: new_empty(x, *shape, dtype=dtype and torch.float32, **named),
    )
    with round_rows_alike():
        together = packed.multiply(x, one_block=one_block)
        for rows in (slice(129, 130), slice(3, 23), slice(60, 100), slice(50, 120)):
            assert packed.multiply(x[rows], one_block=one_block).equal(together[rows])
    expected = x.cpu() @ weight.dequantize().data.T + weight.bias
    assert (together.cpu() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("weight_format", "group_size", "file_bits"),
    [
        (WeightFormat.Q4_0, 32, 4.5),
        (WeightFormat.Q5_0, 32, 5.5),
        (WeightFormat.Q8_0, 32, 8.5),
        (WeightFormat.Q4_K, 32, 4.5),
        (WeightFormat.Q5_K, 32, 5.5),
        (WeightFormat.Q6_K, 16, 6.5625),
        (WeightFormat.MXFP4, 32, 4.25),
        (WeightFormat.INT8, 64, 8.25),
        (WeightFormat.UINT4, 32, 4.5),
        (WeightFormat.UINT4, 128, 4.125),
        (WeightFormat.UINT4, 1024, 4),
        (WeightFormat.UINT8, 1024, 8),
        (WeightFormat.FP8, 128, 8),
    ],
)
def test_memory_is_close_to_the_files_size_and_is_known_beforehand(weight_format, group_size, file_bits):
    num_bytes = count_bytes(cut_into_tiles(random_weight(weight_format, 4, 1024, group_size)))
    assert num_bytes == 4096 * TritonBackend(DEVICE, torch.float16, 1).bytes_per_weight(weight_format, group_size)
    assert num_bytes <= 1.13 * 4096 * file_bits / 8


@pytest.mark.parametrize(("group_size", "reorder"), [(4096, lambda weight: weight), (128, shuffle)])
def test_a_rank_drops_the_codes_of_other_ranks_inputs(group_size, reorder):
    weight = reorder(random_weight(WeightFormat.UINT4, 256, 4096, group_size))
    part = Shard(1, 4).narrow_weight(weight, ROW_PARALLEL)
    assert count_bytes(cut_into_tiles(part)) < 0.4 * count_bytes(cut_into_tiles(weight))


def test_groups_too_small_to_pack_are_left_to_be_dequantized():
    weight, packer = random_weight(WeightFormat.UINT4, 3, 8, 4), create_packer()
    assert not packer.supports(weight.format, 4)
    assert packer.pack_embedding(weight).cpu().equal(weight.dequantize().data)


def test_weights_are_overwritten_only_by_ones_that_the_same_launches_can_read():
    def pack(weight):
        packer = create_packer()
        return packer, packer.pack_linear([weight])

    weight, other = (random_weight(WeightFormat.Q8_0, 4, 128, seed=seed) for seed in (0, 1))
    unlike = [
        weight,
        weight.dequantize(),
        random_weight(WeightFormat.Q8_0, 4, 100),
        # These have tensors of the same shapes and types as each other.
        random_weight(WeightFormat.INT8, 4, 128),
        random_weight(WeightFormat.FP8, 4, 128),
        shuffle(weight),
        replace(weight, bias=torch.ones(4)),
    ]
    packers = [pack(each)[0] for each in unlike]
    assert all(one.can_overwrite_with(another) == (one is another) for one in packers for another in packers)
    (packer, packed), (replacement, _) = (pack(replace(each, bias=torch.ones(4))) for each in (weight, other))
    assert packer.can_overwrite_with(replacement)
    packer.overwrite_with(replacement)
    assert packed.embed(torch.arange(4, device=DEVICE)).cpu().equal(other.dequantize().data)


@pytest.mark.parametrize("fault", ["differ from torch by .* on Q4_K weights", "cannot run on Q4_K weights: no image"])
def test_a_layout_is_checked_when_it_is_first_packed(fault, monkeypatch):
    def broken(self, x, multiply=linear.QuantizedLinear.multiply):
        if "cannot run" in fault:
            raise RuntimeError("no image")
        return multiply(self, x).roll(1, 1)

    monkeypatch.setattr(packing, "CHECKED_DEVICES", (DEVICE.type,))
    monkeypatch.setattr(packing, "_checked", set())
    create_packer(HALF_TYPES[-1]).pack_linear([random_weight(WeightFormat.Q6_K, 90, 64)])
    monkeypatch.setattr(linear.QuantizedLinear, "multiply", broken)
    packer = create_packer(HALF_TYPES[-1])
    packer.pack_linear([random_weight(WeightFormat.Q6_K, 9, 256)])
    packer.pack_linear([LinearWeight.dense(torch.ones(2, 2))])
    with pytest.raises(StartupError, match=f"{fault}.*OUTRIDER_KERNELS=torch"):
        packer.pack_embedding(random_weight(WeightFormat.Q4_K, 9, 256))
