"""A quantized checkpoint that is damaged or unsupported stops the start with one line."""

import pytest
import torch

from outrider import StartupError
from outrider.models.checkpoint import Checkpoint
from outrider.models.support import check_support
from tests import tiny
from tests.engine.models.quantized.archive import edit_settings, edit_tensors, list_cases
from tests.engine.rig import create_runner

DOWN = "model.layers.0.mlp.down_proj"


def assert_refused(named, action, *arguments):
    with pytest.raises(StartupError, match=named) as refusal:
        action(*arguments)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 600


def compressed(weights=(), **settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, **dict(weights)}}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | settings


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4} | settings


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes weights"),
        ({"load_in_8bit": True}, "bitsandbytes weights"),
        ({"quant_method": ["line\nbreak"] * 1000}, "not supported"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv layout"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq layout"),
        ({"quant_method": "awq", "bits": 3}, "AWQ weights of 3 bits"),
        (gptq(bits=5), "5 bits"),
        (gptq(bits=None), "bits must be an integer"),
        (gptq(bits="4"), "bits must be an integer"),
        (gptq(group_size=0), "group_size must be positive or -1"),
        (gptq(checkpoint_format="marlin"), "marlin layout"),
        (gptq(is_marlin_format=True), "marlin layout"),
        (gptq(pack_dtype="int16"), "packed into int16"),
        (gptq(rotation="hadamard"), "rotation"),
        (gptq(dynamic={"+:.*": {"bits": 7}}), "7 bits"),
        (gptq(dynamic={"(": {}}), "not a regular expression"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be two positive integers"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transforms"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(config_groups={"W4A16": 1}), "W4A16 must be an object"),
        (compressed(ignore="lm_head"), "ignore must be a list"),
        (compressed({"type": "float", "num_bits": 6}), "float with 6 bits"),
        (compressed({"type": "float"}), "neither 16 nor 32"),
        (compressed({"type": "float", "num_bits": 8, "symmetric": False}), "zero points"),
        (compressed({"strategy": "attn_head"}), "attn_head"),
        (compressed({"strategy": "block"}), "block_structure"),
    ],
)
def test_settings_are_refused_by_name_without_the_weights(tmp_path, settings, named):
    assert_refused(named, check_support, tmp_path, {"model_type": "llama", "quantization_config": settings})


def set_first(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("case", "suffix", "change", "named"),
    [
        ("awq", ".scales", None, "has no tensor .*down_proj.scales"),
        ("awq", ".qweight", lambda words: words.long(), "stored as I64, but must be I32"),
        ("awq", ".qweight", lambda words: words[:0], r"shape \(0, 8\)"),
        ("awq", ".weight", torch.zeros(64, 96), "has both"),
        ("autogptq-desc-act", ".g_idx", None, "has no tensor .*g_idx"),
        ("autogptq-desc-act", ".g_idx", set_first(2), "not from 0 to 1"),
        ("autogptq-desc-act", ".g_idx", set_first(-1), "not from 0 to 1"),
        ("autogptq-desc-act", ".g_idx", torch.zeros_like, "more than 64 input features in one group"),
        ("autogptq-desc-act", ".bias", set_first(1), "down_proj.bias, which its config.json has no use for"),
        ("compressed-w4a16", ".weight_shape", set_first(1 << 60), "weight_packed has shape"),
        ("compressed-mixed", ".weight_zero_point", None, "has no tensor .*weight_zero_point"),
        ("compressed-g-idx", ".weight_g_idx", None, "has no tensor .*weight_g_idx"),
        ("fp8-blocks", ".weight_scale_inv", None, "no weight_scale or weight_scale_inv"),
        ("fp8-blocks", ".weight_scale_inv", lambda scales: scales.T, r"shape \(2, 1\), but .* imply \(1, 2\)"),
        ("fp8-blocks", ".weight", lambda codes: codes.view(torch.float8_e5m2), "F8_E5M2"),
        ("fp8-blocks", ".weight", lambda codes: codes.bfloat16(), "weight_scale_inv, which its config.json has no use"),
        ("mxfp4", "_blocks", lambda blocks: blocks[None], "does not fit a quantized matrix"),
    ],
)
def test_wrong_tensors_are_refused_on_opening(copy_case, case, suffix, change, named):
    edit_tensors(folder := copy_case(case), {DOWN + suffix: change})
    assert_refused(named, Checkpoint, folder)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("gptq-v2", {"bits": 8}, "qweight has shape"),
        ("gptq-v2", {"group_size": 1 << 60}, "scales has shape"),
        ("awq", {"quant_method": "gptq"}, "scales has shape"),
        ("awq", {"quant_method": "fp8"}, "has no use for"),
        ("compressed-w4a16", {"ignore": ["lm_head"]}, "lm_head.weight_packed is quantized, but .* leave it out"),
    ],
)
def test_settings_that_do_not_fit_the_tensors_are_refused_on_opening(copy_case, case, changes, named):
    edit_settings(folder := copy_case(case), **changes)
    assert_refused(named, Checkpoint, folder)


def test_missing_settings_are_named(copy_case):
    tiny.edit_config(folder := copy_case("awq"), quantization_config=...)
    assert_refused("quantized tensor .*qweight, but no quantization_config", Checkpoint, folder)


def test_a_matrix_that_does_not_fit_the_config_is_refused(copy_case):
    tiny.edit_config(folder := copy_case("awq"), intermediate_size=128)
    assert_refused(r"has shape \(96, 64\), but config.json implies \(128, 64\)", create_runner, folder, "torch")


@pytest.mark.parametrize(
    ("case", "suffix", "value", "named"),
    [
        ("awq", ".scales", torch.nan, "scales holds NaN"),
        ("gptq-v2", ".scales", -torch.inf, "scales holds NaN or infinity"),
        ("compressed-w8a8", ".weight_scale", torch.inf, "weight_scale holds NaN or infinity"),
        ("compressed-nvfp4", ".weight_global_scale", 0, "too close to 0"),
        ("fp8-blocks", ".weight", 0xFF, "weight holds NaN"),
        ("fp8-e8m0", ".weight_scale_inv", 0xFF, "weight_scale_inv holds NaN"),
        ("mxfp4", "_scales", 0xFF, "scales holds NaN"),
    ],
)
def test_values_that_are_not_finite_are_refused_on_loading(copy_case, case, suffix, value, named):
    edit_tensors(folder := copy_case(case), {DOWN + suffix: set_first(value)})
    assert_refused(named, create_runner, folder, "torch")


@pytest.mark.matrix
@pytest.mark.parametrize("case", [case for case in list_cases() if case != "fp8-tensor"])  # whose scale has no axis
@pytest.mark.parametrize(
    "change",
    [lambda x: x[:-1], lambda x: torch.cat([x, x], -1), lambda x: x[None], lambda x: torch.zeros(x.shape).bool()],
    ids=["shorter", "wider", "another axis", "booleans"],
)
def test_any_tensor_of_a_matrix_with_another_shape_or_type_is_refused(copy_case, case, change):
    folder = copy_case(case)
    original = (folder / "model.safetensors").read_bytes()
    stored = Checkpoint(folder)._find_quantized(f"{DOWN}.weight")
    for name in stored.tensor_names:
        edit_tensors(folder, {name: change})
        assert_refused("down_proj", create_runner, folder, "torch")
        (folder / "model.safetensors").write_bytes(original)
