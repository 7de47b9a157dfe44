"""The families that differ most from Llama: against transformers, and against themselves in other batches."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from outrider import StartupError
from outrider.core.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint
from outrider.tree import ROOT, TokenTree
from tests import tiny
from tests.architectures import ARCHITECTURES, MULTIMODAL, write_architecture, write_multimodal
from tests.engine.emulation.builds import every_build
from tests.engine.rig import assert_same_reply, create_engine, create_runner, keep_path, oracle_logits, reply

CONTEXT = np.random.default_rng(0).integers(256, size=45).tolist()  # past every window
TREE = TokenTree([5, 6, 7, 8, 9, 10, 11, 12], [ROOT, ROOT, 1, 0, 2, 2, 5, 6], [0.0] * 8)
BLOCKS = [7, 70, 2, 33]


@cache
def write_once(root, name):
    seed = int(name == "gpt-oss")  # with 0, two experts of the second token tie in bfloat16
    return write_architecture(root / f"architecture-{name}", name, seed)


@pytest.fixture(params=ARCHITECTURES)
def model(request, tmp_path_factory):
    return write_once(tmp_path_factory.getbasetemp(), request.param)


def run_in_pieces(runner):
    """Two chunks of a prefill, a decoded token, and a tree beside another sequence. Then its last path goes on."""
    passes = [
        [SequenceInput(CONTEXT[:19], 0, BLOCKS, 19)],
        [SequenceInput(CONTEXT[19:43], 19, BLOCKS, 24)],
        [SequenceInput(CONTEXT[43:44], 43, BLOCKS, 1)],
        [SequenceInput([1, 2, 3], 0, [9], 1), SequenceInput(CONTEXT[44:] + TREE.tokens, 44, BLOCKS, 9, TREE.parents)],
    ]
    logits = [runner.execute(sequences)[-1].copy() for sequences in passes]
    keep_path(runner, BLOCKS, 45, path := TREE.follow(TREE.tokens_to(7)))
    return np.concatenate([*logits, *runner.execute([SequenceInput([4], 45 + len(path), BLOCKS, 1)])])


def run_each_path(compute):
    paths = [*map(TREE.tokens_to, range(len(TREE))), [*TREE.tokens_to(7), 4]]
    return np.concatenate([compute(CONTEXT), *(compute(CONTEXT + path)[-1:] for path in paths)])


def errors_by_token(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_logits_match_transformers_in_float32(model):
    expected = run_each_path(lambda tokens: oracle_logits(model, tokens))
    assert errors_by_token(run_in_pieces(create_runner(model, "torch")), expected).max() < 5e-5


@pytest.mark.matrix
@pytest.mark.parametrize("backend", every_build())
def test_native_kernels_stay_close_and_give_the_same_bits_in_any_batch(model, backend):
    runner = create_runner(model, backend)
    logits = run_in_pieces(runner)
    whole = run_each_path(lambda tokens: runner.execute([SequenceInput(tokens, 0, range(4), len(tokens))])[0].copy())
    np.testing.assert_array_equal(logits, whole)
    # Rounding can send a few tokens to another expert.
    assert np.quantile(errors_by_token(logits[:45], oracle_logits(model, CONTEXT)), 0.8) < 0.03


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_decoder(model_type, tmp_path):
    folder = write_multimodal(tmp_path, model_type)
    whole = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = whole(torch.tensor([CONTEXT])).logits[0].numpy()
    assert errors_by_token(run_in_pieces(create_runner(folder, "torch"))[:45], expected).max() < 5e-5
    assert Checkpoint(folder).config.end_tokens == {tiny.END, tiny.SECOND_END}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("gemma4-small", "qwen3.5-moe") else pytest.mark.full)
        for name in ARCHITECTURES
    ],
)
def test_speculation_changes_no_reply_and_a_model_is_its_own_perfect_draft(name, tmp_path_factory):
    folder = write_once(tmp_path_factory.getbasetemp(), name)
    engine = create_engine(folder, [folder, "self"])
    plain = reply(engine, speculation="off", temperature=1, seed=3)
    for drafter in ("self", "model"):
        speculated = reply(engine, speculation={"drafter": drafter, "tree": [2, 1, 1]}, temperature=1, seed=3)
        assert_same_reply(engine, speculated, plain)
    assert speculated.speculation.steps == 7


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"hidden_activation": "relu"}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4-small", {"num_kv_shared_layers": 4}),
        ("gemma4-small", {"vocab_size_per_layer_input": 100}),
        ("gemma4-small", {"per_layer_config": {"1": {"sliding_window": 3}}}),
        ("gemma4-small", {"final_logit_softcapping": -1.0}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("qwen3-moe", {"decoder_sparse_step": 0}),
        ("qwen3.5", {"linear_num_value_heads": 5}),
    ],
)
def test_a_value_that_a_family_cannot_use_is_refused_by_name(name, changes, tmp_path):
    tiny.edit_config(write_architecture(tmp_path, name), **changes)
    with pytest.raises(StartupError, match=next(iter(changes))):
        Checkpoint(tmp_path)
