"""transformers' modules on the Triton attention and matrix products."""

import numpy as np
import pytest
import torch

from outrider.core.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint
from tests.fallback_models import write_model
from tests.gpu.rig import both_runners, random_tree


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "dtype", "tolerance"), [("deepseek_v3", torch.float32, 3e-4), ("granite_swa", torch.float16, 0.1)]
)
def test_a_tree_matches_the_reference_without_graphs_and_after_a_swap(model_type, dtype, tolerance, tmp_path):
    first, second = (write_model(tmp_path / str(seed), model_type, seed, num_hidden_layers=2) for seed in range(2))
    rng, logits = np.random.default_rng(0), []
    prompt, tree = rng.integers(256, size=11).tolist(), random_tree(rng, 5)
    sequences = [SequenceInput([1, 2], 0, [3], 1), SequenceInput(prompt + tree.tokens, 0, [5, 2], 7, tree.parents)]
    for runner in both_runners(first, dtype, aux_layers=(1, 2)):
        assert runner._backend.padded_sizes == ()
        swapped, _ = runner.swap_weights(runner.with_weights(Checkpoint(second), lambda done: None))
        logits.append(np.concatenate(swapped.execute(sequences)))
    np.testing.assert_allclose(*logits, atol=tolerance)
