"""The Triton kernels on a cache with pools, whose pages are in another order than the blocks, or gone."""

import numpy as np
import pytest
import torch

from outrider.core.batch import SequenceInput
from outrider.core.page_pool import PoolSize
from tests.architectures import write_architecture
from tests.gpu.rig import both_runners, keep_path


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_sliding_layer_reads_and_moves_only_the_pages_of_its_window(deterministic, tmp_path):
    folder = write_architecture(tmp_path, "gemma3", num_hidden_layers=1, layer_types=["sliding_attention"])
    ours, reference = both_runners(folder, deterministic=deterministic)
    ours.resize_cache(40, PoolSize(9, 4))
    ours.write_pages(ours._backend.upload(np.array([[0, 0, 0], [5, 2, 9], [0, 3, 1]])))
    slots, blocks, logits = ours.cache.layers[0].slots, [5, 2, 9], []
    reference.execute([SequenceInput(range(30), 0, blocks, 0)])
    slots[:] = torch.nan
    slots[48:62] = reference.cache.layers[0][32:46]  # the second block's, since the window has left the first
    for runner in (ours, reference):
        logits.append(runner.execute([SequenceInput([1, 2, 3, 4, 5], 30, blocks, 5, [-1, -1, 0, 1])]))
        keep_path(runner, blocks, 31, [1, 3])
        logits[-1] += runner.execute([SequenceInput([6], 33, blocks, 1)])
    np.testing.assert_allclose(*map(np.concatenate, logits), atol=3e-4, equal_nan=False)
    assert slots[:16].isnan().all()  # padding has a page of its own
