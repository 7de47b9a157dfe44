import numpy as np
import pytest
import torch

from outrider.core.batch import PADDING, ForwardBatch, SequenceInput
from outrider.kernels.cuda import backend, tiling
from outrider.kernels.cuda.kernels import TritonKernels
from outrider.tree import ROOT
from tests import tiny
from tests.engine.rig import oracle_logits
from tests.gpu.rig import DEVICE, HALF_TYPES, both_runners, keep_path, random_tree

MODELS = {
    "a window, and groups of 5": ("mistral", {"sliding_window": 21, "num_attention_heads": 10, "head_dim": 24}),
    "head norms, and no groups": ("qwen3", {"num_attention_heads": 2, "hidden_size": 72}),
}


def compare(runners, sequences, tolerance=2e-4):
    ours, theirs = (np.concatenate(runner.execute(sequences)) for runner in runners)
    np.testing.assert_allclose(ours, theirs, atol=tolerance)


def copy_cache(runners):
    for ours, theirs in zip(*(runner.cache.layers for runner in runners), strict=True):
        ours[:640] = theirs.nan_to_num()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_ragged_batches_of_prompts_and_trees_match_the_reference(name, deterministic, tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "FIXED_SPLIT", 128)
    family, sizes = MODELS[name]
    folder, rng = tiny.write_checkpoint(tmp_path, family, **sizes), np.random.default_rng(0)
    runners = both_runners(folder, deterministic=deterministic)
    blocks = rng.permutation(40).tolist()
    long, short, tree = blocks[:12], blocks[12:14], random_tree(rng, 13)
    # 140 tokens span three tiles of keys. Only the reference reads them, for the interpreter's sake.
    runners[1].execute([SequenceInput(rng.integers(256, size=140).tolist(), 0, long, 0)])
    copy_cache(runners)

    compare(
        runners,
        [SequenceInput([7, *tree.tokens[:10]], 140, long, 11, tree.parents[:10]), SequenceInput([1] * 9, 0, short, 2)],
    )
    # Nodes added to a cached tree, and plain decoding.
    compare(runners, [SequenceInput(tree.tokens[10:12], 151, long, 2, tree.parents[:12])])
    compare(runners, [SequenceInput([3], 9, short, 1), SequenceInput(tree.tokens[12:], 153, long, 1, tree.parents)])
    path = tree.follow(tree.tokens_to(12))
    for runner in runners:
        keep_path(runner, long, 141, path)
    compare(runners, [SequenceInput([5], 141 + len(path), long, 1)])


@pytest.mark.parametrize("window", [None, 5, 100])
def test_prefill_tiles_take_long_chunks_and_trees_beside_decoding(window, tmp_path, monkeypatch):
    """The tree spans three words of its mask, and is deeper than the smallest window."""
    monkeypatch.setattr(tiling, "MIN_PREFILL_PASS", 64)
    monkeypatch.setattr(tiling, "_PROGRAMS_PER_PROCESSOR", 32)
    sizes = {"sliding_window": window, "num_hidden_layers": 1, "num_key_value_heads": 1}
    runners, rng = both_runners(tiny.write_checkpoint(tmp_path, "mistral", **sizes)), np.random.default_rng(2)
    blocks, tree = rng.permutation(40).tolist(), random_tree(rng, 80)
    first, second, third = blocks[:18], blocks[18:36], blocks[36:]
    runners[1].execute([SequenceInput(rng.integers(256, size=270).tolist(), 0, own, 0) for own in (first, second)])
    copy_cache(runners)
    sequences = [
        SequenceInput([8], 0, third, 1),
        SequenceInput(rng.integers(256, size=37).tolist(), 230, first, 37),
        SequenceInput([], 3, third, 0),
        SequenceInput(tree.tokens[45:], 185 + 45, second, 35, tree.parents),
    ]
    compare(runners, sequences)
    [batch] = [each for each in runners[0]._forward._batches if len(each.tokens) == 96]
    assert [int((tasks[:, 0] > 0).sum()) > 3 for _, tasks in batch.tasks] == [False, True]  # three tiles, and split


def test_only_long_contexts_are_split_and_the_tasks_stay_within_their_bounds(target):
    forward, rng = both_runners(target)[0]._forward, np.random.default_rng(3)
    [metadata] = [each for each in forward._batches if len(each.tokens) == 1024]
    sizes = [(1, 100)] * 258 + [(1, 1 << 17), (300, 4000), (int(rng.integers(2, 9)), 50)]
    sequences = [SequenceInput([1] * count, slot, range(slot // 16 + 20), 0) for count, slot in sizes]
    if DEVICE.type == "cpu":  # the interpreter takes a while for each sequence
        sequences = sequences[-8:]
    batch = ForwardBatch.of(sequences)
    metadata.fill(backend.TritonBackend(DEVICE, torch.float32, 1).upload_batch(batch))
    splits, first_parts = metadata.num_splits.cpu().numpy(), metadata.first_parts.cpu().numpy()
    assert (splits[len(batch.tokens) :] == 0).all()
    *short, long, _, last = splits[batch.sequences[:, 0]]
    assert set(short) == {last} == {1} and long > 4

    tasks = np.concatenate([tasks.cpu().numpy() for _, tasks in metadata.tasks])
    covered = sorted((first + step, split) for count, first, *_, split, _, _ in tasks for step in range(count))
    assert covered == [(token, split) for token, count in enumerate(splits) for split in range(count)]
    parts = [first_parts[token] + split for token, split in covered if splits[token] > 1]
    assert len(set(parts)) == len(parts) and max(parts) < metadata.num_parts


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
    monkeypatch.setattr(backend, "GRAPH_SIZES", (2, 8))
    runners = both_runners(target)
    compare(runners, [SequenceInput(range(10), 0, [0], 1), SequenceInput([4], 0, [39], 1)])
    compare(runners, [SequenceInput([1, 2, 3], 10, [0], 3), SequenceInput([5, 6, 7, 8], 1, [39], 0)])
    compare(runners, [SequenceInput([9, 9, 9], 5, [39], 3, [ROOT, ROOT])])
    compare(runners, [SequenceInput([2], 13, [0], 1)])


def fill_with_nan(like, *shape, new_empty=torch.Tensor.new_empty, **named):
    tensor = new_empty(like, *shape, **named)
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def test_a_padded_batch_has_finite_padding_and_reads_its_rows_of_the_block_tables(target, monkeypatch):
    runners = both_runners(target, aux_layers=[1, 2])
    sequences = [SequenceInput([1, 2], 0, [5], 1), SequenceInput([], 0, [6], 0), SequenceInput([3], 0, [7], 1)]
    batch = ForwardBatch.of(sequences)
    batch.sequences[:, -1] = 2, 1, 0
    batch = batch._replace(
        tokens=np.pad(batch.tokens, (0, 3)),
        positions=np.pad(batch.positions, (0, 3)),
        slot_mapping=np.pad(batch.slot_mapping, (0, 3), constant_values=PADDING),
        logit_rows=np.pad(batch.logit_rows, (0, 1)),
        block_tables=batch.block_tables[::-1],
    )
    uploaded = runners[0]._backend.upload_batch(batch)
    monkeypatch.setattr(torch.Tensor, "new_empty", fill_with_nan)
    logits = runners[0].submit(uploaded).cpu()
    assert len(logits) == 3
    np.testing.assert_allclose(logits[:2], np.concatenate(runners[1].execute(sequences)), atol=2e-4)
    for states in runners[0].aux_states.values():
        assert states.tensor.isfinite().all()
        assert states.tensor.any(1).nonzero().flatten().tolist() == [80, 81, 112, len(states.tensor) - 1]


def test_the_output_layer_takes_only_the_rows_that_need_logits(target, monkeypatch):
    runner, rows, linear = both_runners(target)[0], [], TritonKernels.linear
    monkeypatch.setattr(TritonKernels, "linear", lambda ops, x, weight: rows.append(len(x)) or linear(ops, x, weight))
    runner.execute([SequenceInput([1, 2, 3], 0, [0], 1)])
    assert rows[-1] == 1


@pytest.mark.parametrize("shape", [(2, 3), (6, 1)])
def test_slots_move_in_every_layer_and_hidden_state(target, shape):
    runner = both_runners(target, aux_layers=[0, 2])[0]
    tensors = [*runner.cache.layers, *(states.tensor for states in runner.aux_states.values())]
    before = [tensor.normal_().cpu().clone() for tensor in tensors]
    # Within a sequence, a move may overwrite what the one before has read.
    moves = np.array(
        [[21, 22 if shape[1] > 1 else 30, PADDING, 7, 9, 600], [20, 21 if shape[1] > 1 else 31, PADDING, 7, 8, 3]]
    )
    runner.copy_slots(*runner._backend.upload(moves.reshape(2, *shape)))
    for tensor, expected in zip(tensors, before, strict=True):
        expected[moves[1]] = expected[moves[0]]
        assert tensor.cpu().equal(expected)
    read = runner.read_aux_states([9, 1], range(15, 22))
    assert [
        states.equal(expected[[159, *range(16, 22)]])
        for states, expected in zip(read.values(), before[-2:], strict=True)
    ] == [True, True]


def test_a_tied_output_layer_is_the_embedding_itself(tmp_path):
    runners = both_runners(tiny.write_checkpoint(tmp_path, tie_word_embeddings=True))
    assert [runner._decoder.lm_head[0].matrix is runner.embedding for runner in runners] == [True, True]
    compare(runners, [SequenceInput([1, 2], 0, [0], 2)])
