import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.kernels.cuda import graphs
from outrider.kernels.cuda.sampler import sample
from outrider.params import SamplingParams
from outrider.sampling.sampler import Sampler, SamplingMetadata, read_logprob
from outrider.tree import ROOT, TokenTree
from tests import tiny
from tests.engine.rig import oracle_logits
from tests.gpu.rig import DEVICE, both_runners

MODELS = {
    "a window, and groups of 5": ("mistral", {"sliding_window": 21, "num_attention_heads": 10, "head_dim": 24}),
    "head norms, and no groups": ("qwen3", {"num_attention_heads": 2, "hidden_size": 72}),
}
HALF_TYPES = [torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]  # the interpreter has no bfloat16


def random_tree(rng, size):
    parents = [int(rng.integers(max(ROOT, node - 4), node)) for node in range(size)]
    return TokenTree(rng.integers(256, size=size).tolist(), parents, [0.0] * size)


def compare(runners, sequences, tolerance=2e-4):
    ours, theirs = (np.concatenate(runner.execute(sequences)) for runner in runners)
    np.testing.assert_allclose(ours, theirs, atol=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_ragged_batches_of_prompts_and_trees_match_the_reference(name, tmp_path):
    family, sizes = MODELS[name]
    runners, rng = both_runners(tiny.write_checkpoint(tmp_path, family, **sizes)), np.random.default_rng(0)
    blocks = rng.permutation(40).tolist()
    long, short, tree = blocks[:12], blocks[12:14], random_tree(rng, 13)
    # 140 tokens span three tiles of keys. Only the reference reads them, for the interpreter's sake.
    runners[1].execute([SequenceInput(rng.integers(256, size=140).tolist(), 0, long, 0)])
    for ours, theirs in zip(*(runner.cache.layers for runner in runners), strict=True):
        ours[:640] = theirs.nan_to_num()

    compare(
        runners,
        [SequenceInput([7, *tree.tokens[:10]], 140, long, 11, tree.parents[:10]), SequenceInput([1] * 9, 0, short, 2)],
    )
    # Small passes split their contexts: nodes added to a cached tree, and plain decoding.
    compare(runners, [SequenceInput(tree.tokens[10:12], 151, long, 2, tree.parents[:12])])
    compare(runners, [SequenceInput([3], 9, short, 1), SequenceInput(tree.tokens[12:], 153, long, 1, tree.parents)])
    path = tree.follow(tree.tokens_to(12))
    for runner in runners:
        runner.compact_kv(long, 141, path)
    compare(runners, [SequenceInput([5], 141 + len(path), long, 1)])


@pytest.mark.parametrize(("family", "settings"), [("granite", tiny.GRANITE), ("smollm3", tiny.SMOLLM3)])
def test_multipliers_and_layers_without_rope_match_transformers(tmp_path, family, settings):
    folder, tokens = tiny.write_checkpoint(tmp_path, family, **settings), [5, 80, 3, 200, 17, 41]
    runner = both_runners(folder)[0]
    chunks = [SequenceInput(tokens[:5], 0, [2], 5), SequenceInput(tokens[5:], 5, [2], 1)]
    logits = np.concatenate([np.array(runner.execute([chunk])[0]) for chunk in chunks])
    np.testing.assert_allclose(logits, oracle_logits(folder, tokens), atol=2e-4)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_half_precision_stays_close(target, dtype):
    compare(
        both_runners(target, dtype), [SequenceInput([1, 2, 3, 4], 0, [3], 4)], 0.02 if dtype == torch.float16 else 0.2
    )


def test_padding_and_stale_metadata_leave_no_trace_and_large_passes_need_no_graph(target, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (2, 8))
    runners = both_runners(target)
    compare(runners, [SequenceInput(range(10), 0, [0], 1), SequenceInput([4], 0, [39], 1)])
    assert runners[0]._forward.graphs is None
    compare(runners, [SequenceInput([1, 2, 3], 10, [0], 3), SequenceInput([5, 6, 7, 8], 1, [39], 0)])
    compare(runners, [SequenceInput([9, 9, 9], 5, [39], 3, [ROOT, ROOT])])
    compare(runners, [SequenceInput([2], 13, [0], 1)])
    assert runners[0]._forward.graphs is not None


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "repetition_penalty": 3, "logit_bias": {3: 4, 4000: 1}},
        {"temperature": 1.3, "presence_penalty": 1.5, "frequency_penalty": -0.7, "min_tokens": 5},
        {"temperature": 0.7, "top_k": 12, "top_p": 0.8},
        {"temperature": 2, "min_p": 0.3, "top_k": 5000},
        {"top_p": 0},
    ],
)
def test_the_device_draws_what_the_host_does(options, monkeypatch):
    monkeypatch.setattr("outrider.kernels.cuda.sampler._ROWS_AT_ONCE", 8)
    rng = np.random.default_rng(1)
    tree, tokens, width = random_tree(rng, 15), rng.integers(20, size=9).tolist(), 2500
    tree.tokens = [token % 20 for token in tree.tokens]
    logits = rng.normal(size=(17, width)).astype(np.float32)
    logits[:, :20] += 5
    sampler, nodes = Sampler(SamplingParams(**options), 2**64 - 5, 6, frozenset(range(10))), range(ROOT, len(tree))
    sampling = SamplingMetadata(sampler, tokens, tree, nodes, num_choices=3, num_top=4, vocab_size=2400)
    sequences = [
        SequenceInput([tokens[-1], *tree.tokens], 8, [0, 1], 16, tree.parents, sampling),
        SequenceInput([1], 0, [2], 1),
    ]
    *sampled_rows, whole = sample(torch.tensor(logits, device=DEVICE), ForwardBatch(sequences))
    np.testing.assert_array_equal(whole, logits[-1])
    for node, sampled, row in zip(nodes, sampled_rows, logits, strict=False):
        context = tokens, tree.tokens_to(node)
        token = sampler.draw(row[:2400], *context)
        assert sampler.draw(sampled, *context) == token
        ours, theirs = sampler.propose(sampled, *context, 3), sampler.propose(row[:2400], *context, 3)
        assert ours[0] == theirs[0]
        assert ours[1] == pytest.approx(theirs[1], abs=1e-3)
        ours, theirs = read_logprob(sampled, token, 4), read_logprob(row, token, 4)
        assert (ours.logprob, dict(ours.top)) == (
            pytest.approx(theirs.logprob, abs=1e-4),
            pytest.approx(dict(theirs.top), abs=1e-4),
        )


def test_logits_that_are_not_finite_fail_their_own_row():
    sampler = Sampler(SamplingParams(top_p=0.9), 0, 1, frozenset())
    sequences = [
        SequenceInput([1], 0, [block], 1, (), SamplingMetadata(sampler, [1], TokenTree(), [ROOT])) for block in range(2)
    ]
    broken, sound = sample(torch.tensor([[0, torch.nan], [0, 90.0]], device=DEVICE), ForwardBatch(sequences))
    assert sampler.draw(sound, [1], []) == 1
    with pytest.raises(FloatingPointError):
        sampler.draw(broken, [1], [])


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    names = ("add_and_norm", "gated_silu", "rotate_and_store", "add_noise", "attend", "combine")
    assert set(result.stdout.split()) == {f"{name}:sm_{number}" for name in names for number in (80, 90)}
