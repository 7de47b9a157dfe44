"""The CUDA back end, on a GPU if there is one and under Triton's interpreter if not."""

from unittest import mock

import numpy as np
import pytest
import torch

from outrider.core.block_manager import cache_slot
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.reference.backend import TorchBackend
from outrider.models.checkpoint import Checkpoint
from outrider.runner.model_runner import LocalModelRunner
from outrider.speculative import profiler
from outrider.speculative.goodput.cost_model import KNOTS
from outrider.tree import ROOT, TokenTree
from tests.engine.rig import create_engine

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF_TYPES = [torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]  # the interpreter has no bfloat16


def both_runners(folder, dtype=torch.float32, deterministic=False, **options):
    """Triton's, and the reference in fp32 on the CPU."""
    backends = TritonBackend(DEVICE, dtype, 1, deterministic), TorchBackend(torch.device("cpu"), torch.float32, 1)
    return [LocalModelRunner(Checkpoint(folder), backend, 40, 512, **options) for backend in backends]


def create_engine_on(kernels, target, draft, **options):
    """torch's runs on the CPU. The interpreter is spared the check at start-up, which has tests of its own."""
    options |= {"dtype": "float32", "kv_cache_gb": 0.01, "device": DEVICE.type if kernels == "triton" else "cpu"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(profiler, "measure_curve", lambda *_: [1.0] * len(KNOTS))  # the interpreter's speed says nothing
        patch.setenv("OUTRIDER_KERNELS", kernels)
        if DEVICE.type == "cpu":
            patch.setattr(TritonBackend, "check", lambda backend, configs: None)
        return create_engine(target, draft, **options)


def round_rows_alike():
    """The interpreter multiplies with BLAS, which rounds two equal rows differently. A GPU's instructions do not."""
    return mock.patch.object(np, "matmul", lambda left, right, dtype: np.einsum("ik,kj->ij", left, right, dtype=dtype))


def random_tree(rng, size):
    parents = [int(rng.integers(max(ROOT, node - 4), node)) for node in range(size)]
    return TokenTree(rng.integers(256, size=size).tolist(), parents, [0.0] * size)


def keep_path(runner, blocks, tree_start, path):
    """Moves these nodes to where a chain's would be."""
    moves = [[[cache_slot(blocks, tree_start + node) for node in nodes]] for nodes in (path, range(len(path)))]
    runner.copy_slots(*runner._backend.upload(np.array(moves)))
