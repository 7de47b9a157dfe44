"""The rest of the engine on quantized checkpoints."""

from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, Shard
from tests import tiny
from tests.engine.models.quantized.archive import edit_tensors, list_cases, read_checksums
from tests.engine.rig import (
    MAX_DIVERGENCE,
    PROMPT,
    assert_same_reply,
    create_engine,
    measure_divergence,
    oracle_logits,
    reply,
)
from tests.engine.runner.test_tensor_parallel import run_two_ranks

EVERY_CASE = pytest.mark.parametrize("case", list_cases())


@cache
def dequantized(folder):
    """A plain checkpoint of the same model. test_readers.py shows that its matrices are the library's."""
    plain, checkpoint = folder.with_name(f"{folder.name} in floats"), Checkpoint(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"{module}.weight": checkpoint.read_stored(f"{module}.weight") for module in read_checksums(folder)[1]}
    plain.mkdir()
    kept = {key: value.float() for key, value in tensors.items() if key.endswith(".weight")}
    save_file(kept, plain / "model.safetensors")
    (plain / "config.json").write_bytes((folder / "config.json").read_bytes())
    tiny.edit_config(plain, quantization_config=...)
    return plain


@EVERY_CASE
@pytest.mark.parametrize("backend", MAX_DIVERGENCE)
def test_logits_are_those_of_the_dequantized_weights_in_transformers(cases, case, backend):
    assert measure_divergence(cases / case, backend, dequantized(cases / case)) < MAX_DIVERGENCE[backend]


def some(*usual):
    cases = [case if case in usual else pytest.param(case, marks=pytest.mark.full) for case in list_cases()]
    return pytest.mark.parametrize("case", cases)


@some("gptq-v1-mixed", "compressed-w8a8")
def test_a_quantized_draft_changes_nothing_in_the_reply(cases, case):
    engine = create_engine(cases / case, cases / "awq", kv_cache_gb=0.01)
    drafted = reply(engine, speculation={"tree": [3, 2, 2]})
    assert drafted.speculation.accepted > 0
    assert_same_reply(engine, drafted, reply(engine, speculation="off"))


@EVERY_CASE
def test_the_ranks_parts_make_up_each_matrix(cases, case):
    """Three ranks cut groups and blocks, and need padding."""
    whole, ranks = Checkpoint(cases / case), [Checkpoint(cases / case, shard=Shard(rank, 3)) for rank in range(3)]
    for module, (*shape, _, _, _) in whole.matrices.items():
        expected = whole.read_linear(module, *shape, None).dequantize().data
        for split in (COLUMN_PARALLEL, ROW_PARALLEL):
            joined = torch.cat([rank.read_linear(module, *shape, split).dequantize().data for rank in ranks], split)
            kept, padding = joined.tensor_split([shape[split]], split)
            assert kept.equal(expected) and not padding.any()


@pytest.mark.full
@pytest.mark.parametrize("case", ["autogptq-desc-act", "gptq-v1-mixed", "compressed-mixed", "fp8-blocks"])
def test_two_ranks_match_transformers(cases, case, tmp_path):
    tokens, logprobs, _ = run_two_ranks(cases / case, tmp_path / "meeting")
    logits = oracle_logits(dequantized(cases / case), PROMPT + tokens)
    expected = torch.tensor(logits[len(PROMPT) - 1 : -1]).log_softmax(1)
    assert tokens == expected.argmax(1).tolist()
    np.testing.assert_allclose(logprobs, expected.amax(1), atol=1e-4)


def test_a_bias_that_the_config_asks_for_is_read(copy_case):
    key, bias = "model.layers.0.mlp.down_proj.bias", torch.randn(64).half()
    tiny.edit_config(folder := copy_case("autogptq-desc-act"), mlp_bias=True)
    edit_tensors(folder, {key: bias})
    assert Checkpoint(folder).read(key, 64).equal(bias)
