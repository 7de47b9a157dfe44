"""Two tensor-parallel ranks on the Triton kernels: over NCCL if there are two GPUs, and over gloo if there is none."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.engine.rig import oracle_logits
from tests.gpu.quantized_rig import write_dequantized
from tests.gpu.rig import DEVICE

RANK = """
import sys
from pathlib import Path
import numpy as np, pytest, torch
from outrider.core.batch import SequenceInput
from outrider.kernels.cuda.backend import TritonBackend
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import Shard
from outrider.runner.tensor_parallel import Ranks, TensorParallelRunner, follow
from tests.gpu.interpreter import speed_up
from tests.gpu.quantized_rig import read_quantized
from tests.gpu.rig import round_rows_alike
Checkpoint.read_linear = read_quantized
round_rows_alike().start()
if not torch.cuda.is_available():
    speed_up(pytest.MonkeyPatch())
work, folder, device, rank = sys.argv[1:]
ranks = Ranks(2, Path(work, "meeting"))
if rank == "1":
    follow(ranks, 1)
backend = TritonBackend(torch.device(device), torch.float32, 1, deterministic=True)
runner = TensorParallelRunner(ranks, Checkpoint(folder, shard=Shard(0, 2)), backend, 1, 16)
runner.resize_cache(4)
_, tree = runner.execute([SequenceInput([9], 0, [1], 0), SequenceInput([5, 6, 7], 0, [2], 3, [-1, -1])])
runner.copy_slots(*backend.upload(np.array([[[34]], [[33]]])))
[after] = runner.execute([SequenceInput([8], 2, [2], 1)])
[chain] = runner.execute([SequenceInput([5, 7, 8], 0, [3], 3)])
np.save(Path(work, "logits.npy"), [np.concatenate([tree[[0, 2]], after]), chain])
"""


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_two_deterministic_ranks_match_transformers_and_give_a_tree_a_chains_bits(tmp_path):
    """Two layers are quantized, in every format, and the third is dense."""
    target = write_dequantized(tmp_path / "target", num_hidden_layers=3)
    first, second = (
        subprocess.Popen([sys.executable, "-c", RANK, tmp_path, target, DEVICE.type, rank]) for rank in "01"
    )
    try:
        assert first.wait(300) == 0
        assert second.wait(60) != 0  # it notices that rank 0 has gone
    finally:
        first.kill()
        second.kill()
    tree, chain = np.load(tmp_path / "logits.npy")
    assert tree.tobytes() == chain.tobytes()
    np.testing.assert_allclose(chain, oracle_logits(target, [5, 7, 8]), atol=2e-4)
