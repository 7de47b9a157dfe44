"""Tiny models whose matrices are quantized, through the Triton back end."""

import numpy as np
import pytest
import torch

from outrider.core.batch import SequenceInput
from outrider.kernels.reference.packing import DenseLinear
from outrider.models.checkpoint import Checkpoint
from outrider.names import SHARED
from tests import tiny
from tests.engine.rig import assert_idle, oracle_logits, reply
from tests.gpu.quantized_rig import read_quantized, write_dequantized
from tests.gpu.rig import HALF_TYPES, both_runners, create_engine_on, round_rows_alike

TOKENS = [5, 80, 3, 200, 17, 41]
PASS = [SequenceInput(TOKENS, 0, [2], len(TOKENS))]
MOST_DIVERGENCE = {torch.float32: 1e-9, torch.float16: 1e-5, torch.bfloat16: 1e-3}  # in nats a token


@pytest.fixture(autouse=True)
def quantized_files(monkeypatch):
    monkeypatch.setattr(Checkpoint, "read_linear", read_quantized)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dequantized(tmp_path_factory.mktemp("quantized"))


def measure_divergence(logits, folder):
    ours, theirs = (torch.tensor(each).double().log_softmax(1) for each in (logits, oracle_logits(folder, TOKENS)))
    return float((theirs.exp() * (theirs - ours)).sum(1).mean())


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES])
def test_a_model_of_every_format_is_close_to_its_dequantized_weights_in_transformers(folder, dtype):
    runner = both_runners(folder, dtype)[0]
    assert runner._decoder.lm_head == [runner.embedding] and runner.embedding.tiles.layout.format == "Q6_K"
    assert measure_divergence(runner.execute(PASS)[0], folder) < MOST_DIVERGENCE[dtype]


def test_a_draft_is_swapped_between_dense_and_quantized_weights(folder, tmp_path):
    dense = write_dequantized(tmp_path / "dense", is_marked=False)
    other = write_dequantized(tmp_path / "other", seed=1)
    runner = both_runners(dense)[0]
    for successor, is_in_place in ((folder, False), (other, True), (dense, False)):
        serving, _ = runner.swap_weights(runner.with_weights(Checkpoint(successor), lambda fraction: None))
        assert (serving is runner) == is_in_place
        runner = serving
        logits = runner.execute([SequenceInput(TOKENS[:1], 0, [2], 1)])[0]
        np.testing.assert_allclose(logits, oracle_logits(successor, TOKENS[:1]), atol=2e-4)


def test_speculation_changes_no_bit_of_a_deterministic_reply(tmp_path):
    folder = write_dequantized(tmp_path, num_hidden_layers=1)
    engine = create_engine_on("triton", folder, folder, deterministic=True)
    with round_rows_alike():
        plain, speculated = (
            reply(engine, TOKENS[:2], max_tokens=4, speculation=each) for each in (0, {"tree": [2, 1]})
        )
    assert (speculated.token_ids, speculated.logprobs) == (plain.token_ids, plain.logprobs)
    assert speculated.speculation.accepted == 2
    assert_idle(engine)


@pytest.mark.parametrize(("option", "weight_format"), [("int8", "int8"), ("int4", "Q4_K")])
def test_quantize_rounds_the_target_and_a_draft_stays_dense_by_default(tmp_path, option, weight_format):
    folder = tiny.write_checkpoint(tmp_path, hidden_size=256, num_hidden_layers=1, initializer_range=0.05)
    engine = create_engine_on("triton", folder, folder, quantize=option, draft_precision="auto")
    draft = engine._speculator._drafters["model"].runners[SHARED]
    assert engine._runner._decoder._layers[0].attend._qkv[0].tiles.layout.format == weight_format
    assert isinstance(draft._decoder._layers[0].attend._qkv[0], DenseLinear)
    assert 0 < measure_divergence(engine._runner.execute(PASS)[0], folder) < {"int8": 2e-4, "int4": 0.02}[option]
