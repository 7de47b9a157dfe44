"""Gated DeltaNet on the CPU. test_architectures.py compares the torch back end's with transformers'."""

import numpy as np
import pytest
import torch

from outrider.models.config import DeltaNetSpec
from outrider.tree import ROOT, TokenTree
from tests.engine.emulation.builds import every_build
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
    run_without_saved_states,
)
from tests.engine.rig import create_backend, native_backends


def test_the_reference_reads_only_the_latest_state_and_the_inputs_since():
    assert_close(run_with_saved_states(create_reference()), expected_results())


@pytest.mark.parametrize("backend", every_build(full=("avx512", "avx512vnni")))
def test_saved_states_chunks_and_trees_change_no_bit(backend):
    results = run_with_saved_states(Rig(create_backend(backend)))
    assert_close(results, expected_results())
    assert_equal(results, run_without_saved_states(Rig(create_backend(backend))))


@pytest.mark.matrix
@native_backends
@pytest.mark.parametrize(
    "parents",
    [
        [node // 2 - 1 for node in range(100)],
        [ROOT] * 40,
        list(range(ROOT, 69)),
        [int(np.random.default_rng(node).integers(max(ROOT, node - 6), node)) for node in range(100)],
    ],
    ids=["binary", "flat", "chain", "random"],
)
@pytest.mark.parametrize("context", [[], CONTEXT[:19]], ids=["alone", "after a prompt"])
def test_a_large_tree_gives_the_bits_of_its_paths_in_one_pass_or_several(backend, parents, context):
    rig, tree = Rig(create_backend(backend)), TokenTree(random_tokens(2, len(parents)), parents)
    expected = run_each_path(rig, context, tree)
    assert_equal(rig.run((context + tree.tokens, 0, OTHER_BLOCKS, parents)), [expected])
    for first in range(0, len(tree), 13):
        slot = len(context) + first
        outputs = rig.run((tree.tokens[first : first + 13], slot, BLOCKS, parents[: first + 13]))
        assert_equal(outputs, [expected[slot : slot + 13]])


@native_backends
@pytest.mark.parametrize(
    "spec", [DeltaNetSpec(2, 6, 128, 128, 4), DeltaNetSpec(1, 1, 1, 1, 1), DeltaNetSpec(1, 17, 3, 65, 20)], ids=str
)
def test_any_sizes_match_the_reference(backend, spec):
    def run(rig):
        rig.save_state(BLOCKS[1], 1)
        outputs = rig.run((CONTEXT[:40], 0, BLOCKS))
        rig.cache.state_pages[BLOCKS[1]] = 2
        return *outputs, *rig.run((CONTEXT[40:], 40, BLOCKS, [ROOT, ROOT, 0, 1])), rig.read_state(1)

    assert_close(run(Rig(create_backend(backend), spec)), run(create_reference(spec)))


@pytest.mark.parametrize("backend", every_build())
def test_a_state_that_only_decays_goes_to_zero_without_denormals(backend):
    rig, smallest = Rig(create_backend(backend)), np.finfo(np.float32).tiny
    rig.cache.inputs.zero_()
    rig.cache.states[0] = torch.tensor(smallest) * 1.25
    rig.cache.state_pages[BLOCKS[0]] = 1
    rig.save_state(BLOCKS[1], 1)
    rig.run(([1], 32, BLOCKS))
    state = rig.read_state(1)
    assert (state[0] >= smallest).all() and not state[-1].any()
    assert not state[state < smallest].any()
    assert smallest / np.float32(2) > 0  # the caller's thread has its own mode back
