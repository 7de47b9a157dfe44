"""The Triton kernels of Gated DeltaNet, against the torch back end and against themselves."""

import numpy as np
import pytest
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.kernels.cuda import delta_net
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.cuda.tiling import MIN_PREFILL_PASS
from outrider.models.config import DeltaNetSpec
from outrider.tree import ROOT, TokenTree
from tests.engine.kernels.delta_net_rig import (
    BLOCKS,
    CONTEXT,
    OTHER_BLOCKS,
    Rig,
    assert_close,
    assert_equal,
    create_reference,
    expected_results,
    random_tokens,
    run_each_path,
    run_with_saved_states,
)
from tests.gpu.rig import DEVICE

BACKEND = TritonBackend(DEVICE, torch.float32, 1)
SMALL = DeltaNetSpec(1, 2, 5, 3, 3)  # one program for each sequence, since the interpreter is slow


def test_saved_states_chunks_and_trees_match_the_reference():
    assert_close(run_with_saved_states(Rig(BACKEND)), expected_results())


@pytest.mark.full
@pytest.mark.parametrize("context", [[], CONTEXT[:2]], ids=["alone", "after a prompt"])
def test_a_tree_gives_the_bits_of_its_paths(context):
    rig, tree = Rig(BACKEND, SMALL), TokenTree(random_tokens(2, 9), [ROOT, 0, 0, ROOT, 2, 4, 1, 1, 5])
    outputs = rig.run((context + tree.tokens, 0, OTHER_BLOCKS, tree.parents))
    assert_equal(outputs, [run_each_path(rig, context, tree)])


@pytest.mark.full
def test_a_saved_state_changes_no_bit():
    rig = Rig(BACKEND, SMALL)
    rig.save_state(BLOCKS[0], 1)
    [whole] = rig.run((CONTEXT[:20], 0, BLOCKS))
    rig.use_state(BLOCKS, 0)
    assert_equal(rig.run((CONTEXT[18:20], 18, BLOCKS)), [whole[18:]])


@pytest.mark.full
@pytest.mark.parametrize("spec", [DeltaNetSpec(2, 4, 128, 128, 4), DeltaNetSpec(1, 11, 130, 3, 1)], ids=str)
def test_states_of_several_slices_match_the_reference(spec):
    sequence = CONTEXT[:4], 0, BLOCKS, [ROOT, ROOT]
    assert_close(Rig(BACKEND, spec).run(sequence), create_reference(spec).run(sequence))


@pytest.mark.full
def test_a_prefill_and_more_sequences_than_programs(monkeypatch):
    monkeypatch.setattr(delta_net, "_SEQUENCES_AT_ONCE", 2)
    sequences = [([1], 0, [0]), (random_tokens(3, MIN_PREFILL_PASS), 0, BLOCKS), ([], 0, [1]), ([2, 3], 0, [20])]
    assert_close(Rig(BACKEND, SMALL).run(*sequences), create_reference(SMALL).run(*sequences))


def test_padding_gets_zeros_and_stores_nothing():
    rig = Rig(BACKEND, SMALL)
    rig.forward.capture([8])
    rig.run(([1], 0, [0]), ([2], 0, [1]), ([3], 0, [2]))  # the next pass must ignore their rows of the table
    rig.cache.inputs.fill_(torch.nan)
    batch = ForwardBatch.of([SequenceInput([4, 5], 0, BLOCKS, 2)])._replace(logit_rows=np.arange(8))
    outputs = BACKEND.to_host(rig.forward(BACKEND.upload_batch(batch)))
    assert_close([outputs[:2]], create_reference(SMALL).run(([4, 5], 0, BLOCKS)))
    assert not outputs[2:].any()
    assert rig.cache.inputs.isfinite().any(1).sum() == 2
