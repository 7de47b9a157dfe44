"""A file that llama.cpp's converter wrote runs as the checkpoint that it was made from."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from outrider import StartupError
from outrider.core.batch import SequenceInput
from outrider.model_files.gguf.model import open_gguf
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.tensors import GgufTensor
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, Shard
from outrider.models.tensor_files import TensorFiles
from outrider.models.weight_format import WeightFormat
from outrider_learning.storage.fingerprint import inspect_model
from outrider_learning.training.causal_model import load_causal_model
from tests.engine.models.converted.cases import CASES
from tests.engine.models.test_architectures import CONTEXT, errors_by_token
from tests.engine.rig import NATIVE, assert_same_reply, create_engine, create_runner, oracle_logits, reply
from tests.gguf_files import quantize, write

KINDS = ("Q8_0", "Q4_0", "MXFP4", "Q5_0", "Q4_1")


def cases(*by_default, among=CASES):
    marked = (pytest.param(case, marks=[] if case in by_default else pytest.mark.full) for case in among)
    return pytest.mark.parametrize("case", list(marked))


def compute_logits(model, backend="torch"):
    return create_runner(model, backend).execute([SequenceInput(CONTEXT, 0, range(4), len(CONTEXT))])[0]


def write_quantized(folder, metadata, tensors):
    """Returns a file with quantized matrices, and one with their values."""
    both = zip(("quantized.gguf", "floats.gguf"), quantize(tensors, KINDS), strict=True)
    return [write(folder / name, metadata, each) for name, each in both]


@cases("gemma3", "gemma4-small", "gemma4-moe", "gpt-oss", "mixtral-fused", "phi4-mini", "qwen3.5")
def test_logits_are_those_of_transformers_from_the_folder(converted, original, case):
    folder = original(case)
    expected = compute_logits(folder) if case == "qwen3-vl" else oracle_logits(folder, CONTEXT)  # no causal class
    assert errors_by_token(compute_logits(converted(case)), expected).max() < 5e-5


@cases()
def test_training_starts_from_the_model_that_serves(converted, case):
    with torch.no_grad():
        logits = load_causal_model(Checkpoint(converted(case)), "eager")(torch.tensor([CONTEXT])).logits[0]
    assert errors_by_token(compute_logits(converted(case)), logits.numpy()).max() < 5e-5


@cases("gemma4-moe", "qwen3.5")
def test_quantized_matrices_stay_packed_and_keep_their_values(tmp_path, content, case):
    quantized, floats = write_quantized(tmp_path, *content(case))
    ours, theirs = Checkpoint(quantized), Checkpoint(floats)
    torch.testing.assert_close(ours.read_all(), theirs.read_all(), rtol=0, atol=0, check_dtype=False)
    ours, theirs = (Checkpoint(path, shard=Shard(1, 2)) for path in (quantized, floats))
    for module, header in ours.matrices.items():
        for split in (COLUMN_PARALLEL, ROW_PARALLEL):
            weight, expected = (model.read_linear(module, *header[:2], split) for model in (ours, theirs))
            assert weight.format is WeightFormat(header.quantized_as if header.group_size else "dense")
            assert weight.dequantize().data.float().equal(expected.data.float())
    assert len({header.format for header in ours.matrices.values()}) == len(KINDS)


@cases("gemma4-moe", "granite-moe")
@pytest.mark.parametrize("backend", NATIVE[:1])
def test_the_native_kernels_stay_close_to_a_quantized_files_values(tmp_path, content, case, backend):
    quantized, floats = write_quantized(tmp_path, *content(case))
    expected = compute_logits(floats)
    # Tiny models differ tenfold in how they amplify rounding, so `--quantize int8` of the same values sets the limit.
    packed, rounded = (
        np.median(errors_by_token(compute_logits(*run), expected))
        for run in ((quantized, backend), (floats, f"{backend} int8"))
    )
    assert packed < min(1.25 * rounded, 0.1)


@cases("gpt-oss", among=["gpt-oss", "gemma4-small", "qwen3.5-moe"])
def test_speculation_changes_no_reply_from_mxfp4(tmp_path, content, case):
    path = write(tmp_path / "model.gguf", content(case)[0], quantize(content(case)[1], ["MXFP4"])[0])
    engine = create_engine(path, path, kv_cache_gb=0.01)
    drafted = reply(engine, speculation={"drafter": "model", "tree": [2, 1, 1]})
    assert drafted.speculation.accepted > 12
    assert_same_reply(engine, drafted, reply(engine, speculation="off"))


@cases("qwen3.5", among=["qwen3.5", "qwen3.5-moe", "qwen3.5-moe-fused"])
def test_the_mtp_layer_has_the_checkpoints_names_and_values(converted, original, case):
    model, files = open_gguf(converted(case)), TensorFiles(original(case))
    ours = {key: GgufTensor(model, view).read_floats() for key, view in model.tensors.items() if "mtp." in key}
    theirs = {key: files.read_stored(key) for key in files if key.startswith("mtp.")}
    assert "mtp.fc.weight" in theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)


def test_an_expert_reads_only_its_own_bytes(tmp_path, content):
    metadata, tensors = content("mixtral")
    stack = tensors["blk.1.ffn_up_exps.weight"][0].copy()
    stack[2, 0, :2] = 0xC0, 0x7F  # NaN
    checkpoint = Checkpoint(
        write(tmp_path / "a.gguf", metadata, tensors | {"blk.1.ffn_up_exps.weight": (stack, Type.BF16)})
    )
    experts = checkpoint.read_experts("model.layers.1.mlp.experts", checkpoint.config.layers[1].moe, 64)
    assert [next(experts).up.data.shape for _ in range(2)] == [(96, 64)] * 2
    with pytest.raises(StartupError, match=r"blk.1.ffn_up_exps.weight\[2\] holds NaN"):
        next(experts)


@pytest.mark.parametrize(("case", "num_layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_27b_gemmas_scale_attention_by_the_hidden_size(tmp_path, content, case, num_layers):
    metadata, tensors = content(case)
    first = {name.removeprefix("blk.0."): each for name, each in tensors.items() if name.startswith("blk.0.")}
    layers = {f"blk.{layer}.{name}": each for layer in range(num_layers) for name, each in first.items()}
    path = write(tmp_path / "model.gguf", metadata | {f"{case}.block_count": num_layers}, tensors | layers)
    assert open_gguf(path).config["query_pre_attn_scalar"] == 64 // 4


def test_a_gemma_in_float16_runs_in_bfloat16(tmp_path, content):
    metadata, tensors = content("gemma3")
    assert Checkpoint(write(tmp_path / "a.gguf", metadata, quantize(tensors, ["F16"])[0])).dtype == torch.bfloat16


def test_a_fingerprint_counts_every_expert_and_follows_the_rope_factors(tmp_path, converted, original, content):
    assert inspect_model(converted("gpt-oss")).num_parameters == inspect_model(original("gpt-oss")).num_parameters
    metadata, tensors = content("phi4-mini")
    factors = {"rope_factors_short.weight": (np.full(6, 3, np.float32), Type.F32)}
    plain, other = (
        inspect_model(write(tmp_path / f"{len(each)}.gguf", metadata, tensors | each)) for each in ({}, factors)
    )
    assert plain.as_target == other.as_target and plain.as_draft != other.as_draft
