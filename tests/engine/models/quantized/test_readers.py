"""Each layout unpacks to the weights that its own library gives."""

import json

import pytest
import torch
from safetensors.torch import load_file

from outrider.models.checkpoint import Checkpoint
from outrider.models.quantized import packing
from outrider_learning.storage.fingerprint import inspect_model
from tests import tiny
from tests.engine.models.quantized.archive import checksum, edit_settings, edit_tensors, list_cases, read_checksums

LAYER = "model.layers.0"
DOWN, UP = f"{LAYER}.mlp.down_proj", f"{LAYER}.mlp.up_proj"


def assert_weights_are_the_librarys(folder):
    checkpoint, (dtype, expected) = Checkpoint(folder), read_checksums(folder)
    found = {}
    for module, header in checkpoint.matrices.items():
        if header.quantized_as:
            weight = checkpoint.read_linear(module, header.out_features, header.in_features, None)
            assert (weight.out_features, weight.in_features, weight.format, weight.group_size) == header[:4]
            found[module] = checksum(weight.dequantize(dtype).data)
    assert found == expected


@pytest.mark.parametrize("case", list_cases())
def test_weights_are_exactly_the_librarys(cases, case, monkeypatch):
    assert_weights_are_the_librarys(cases / case)
    monkeypatch.setattr(packing, "_WEIGHTS_AT_ONCE", 1)  # in many pieces, as a large matrix is unpacked
    monkeypatch.setattr(packing, "_ROWS_MULTIPLE", 24)
    assert_weights_are_the_librarys(cases / case)


@pytest.mark.parametrize("case", list_cases())
def test_parameters_are_counted_as_weights_and_the_dtype_is_that_of_the_floats(cases, case):
    checkpoint, facts = Checkpoint(cases / case), inspect_model(cases / case)
    # AutoGPTQ's biases and the scales of activations are too few to matter.
    assert facts.num_parameters == checkpoint.num_parameters == pytest.approx(2 * 263 * 64 + 30720 + 192, rel=0.01)
    assert checkpoint.dtype == load_file(cases / case / "model.safetensors")["model.norm.weight"].dtype


@pytest.mark.parametrize(
    ("case", "module", "expected"),
    [
        ("awq", DOWN, ("uint4", 32, "AWQ 4-bit")),
        ("autogptq-3-bit-rows", DOWN, ("uint4", 96, "GPTQ 3-bit")),
        ("gptq-v1-mixed", f"{LAYER}.self_attn.q_proj", ("uint8", 32, "GPTQ 8-bit")),
        ("compressed-w4a16", "lm_head", ("uint4", 32, "compressed-tensors 4-bit")),
        ("compressed-w8a8", DOWN, ("int8", 64, "compressed-tensors 8-bit")),
        ("compressed-nvfp4", DOWN, ("dense", 0, "NVFP4")),
        ("fp8-blocks", DOWN, ("fp8", 64, "FP8")),
        ("fp8-tensor", DOWN, ("fp8", 96, "FP8")),
        ("mxfp4", DOWN, ("MXFP4", 32, "MXFP4")),
    ],
)
def test_a_matrix_keeps_its_format(cases, case, module, expected):
    assert Checkpoint(cases / case).matrices[module][2:] == expected


def labelled_as_version_2(folder):
    settings = json.loads((folder / "quantize_config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(settings | {"checkpoint_format": "gptq_v2"}))


def version_2_zeros_labelled_as_version_1(folder):
    edit_tensors(folder, {f"{DOWN}.qzeros": lambda words: words + 0x11111111})


def early_autoawq_settings(folder):
    tiny.edit_config(folder, quantization_config=...)
    (folder / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}')


def early_compressed_tensors(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings["sparsity_config"] = {"format": "dense", "sparsity_structure": "2:4"}
    tiny.edit_config(folder, quantization_config=..., compression_config=settings)
    zeros, no_order = torch.zeros(64, 3, dtype=torch.int8), torch.full((96,), -1, dtype=torch.int32)
    edit_tensors(folder, {f"{DOWN}.weight_zero_point": zeros, f"{DOWN}.weight_g_idx": no_order})


def unpacked_zero_points(folder):
    def unpack(words):
        return torch.stack([(words >> shift & 15) - 8 for shift in range(0, 32, 4)], 1).flatten(0, 1).to(torch.int8)

    edit_tensors(folder, {f"{DOWN}.weight_zero_point": unpack})


def a_byte_for_each_4_bit_weight(folder):
    words = load_file(folder / "model.safetensors")[f"{DOWN}.weight_packed"]
    values = torch.stack([(words >> shift & 15) - 8 for shift in range(0, 32, 4)], 2).flatten(1).to(torch.int8)
    edit_tensors(folder, {f"{DOWN}.weight": values, f"{DOWN}.weight_packed": None, f"{DOWN}.weight_shape": None})


def float32_in_the_config(folder):
    tiny.edit_config(folder, dtype="float32")
    assert Checkpoint(folder).dtype == torch.bfloat16  # only the scales are in float32


def a_scale_for_each_row_and_no_block_size(folder):
    tiny.edit_config(folder, quantization_config={"quant_method": "fp8"})
    edit_tensors(folder, {f"{DOWN}.weight_scale": lambda scale: scale.reshape(1, 1).expand(64, 1)})


def bare_decoder(folder):
    stored = load_file(folder / "model.safetensors")
    edit_tensors(folder, dict.fromkeys(stored) | {key.removeprefix("model."): each for key, each in stored.items()})


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("autogptq-desc-act", labelled_as_version_2),
        ("autogptq-desc-act", version_2_zeros_labelled_as_version_1),
        ("gptq-v2", lambda folder: edit_tensors(folder, {f"{DOWN}.g_idx": None})),
        ("awq", early_autoawq_settings),
        ("awq", bare_decoder),
        ("compressed-w4a16", early_compressed_tensors),
        ("compressed-w4a16", a_byte_for_each_4_bit_weight),
        ("compressed-mixed", unpacked_zero_points),
        ("fp8-blocks", float32_in_the_config),
        ("fp8-tensor", lambda folder: edit_settings(folder, weight_block_size=[128, 128])),
        ("fp8-tensor", a_scale_for_each_row_and_no_block_size),
        ("fp8-e8m0", lambda folder: edit_tensors(folder, {f"{UP}.weight_scale_inv": lambda e: e.view(torch.uint8)})),
    ],
)
def test_other_ways_to_store_the_same_weights(copy_case, case, change):
    change(folder := copy_case(case))
    assert_weights_are_the_librarys(folder)


def test_the_file_may_have_the_name_that_autogptq_gives_it(copy_case):
    folder = copy_case("gptq-v1-mixed")
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    assert Checkpoint(folder).matrices[DOWN].quantized_as.startswith("GPTQ")


@pytest.mark.parametrize("content", ['{"bits": 4, "group_size": 128}', '{"quant_method": "another tool"}'])
def test_settings_left_beside_float_weights_change_nothing(tmp_path, content):
    (tiny.write_checkpoint(tmp_path) / "quantize_config.json").write_text(content)
    assert not any(header.quantized_as for header in Checkpoint(tmp_path).matrices.values())


@pytest.mark.parametrize("bits", range(2, 9))
def test_a_row_may_end_inside_a_word(bits):
    codes = torch.randint(1 << bits, (37,)).tolist()
    run = sum(code << bits * index for index, code in enumerate(codes))
    octets = bytearray(run.to_bytes(4 * packing.count_words(37, bits), "little"))
    assert packing.unpack_bits(torch.frombuffer(octets, dtype=torch.int32)[None], bits, 37).tolist() == [codes]
