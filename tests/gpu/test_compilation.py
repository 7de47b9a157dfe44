"""Every kernel compiles for Hopper and Ampere, within their registers and shared memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MODEL = {"plan_batch", "add_and_norm", "gated", "rotate_and_store", "attend", "combine", "move_slots"}
MODEL |= {"attend_by_position", "multiply"}
DELTA_NET = {"store_inputs", "run_recurrence", "norm_reads"}
QUANTIZED = {"multiply_quantized", "add_splits", "reorder_inputs", "embed_quantized"}
EXPERTS = {"choose_experts", "group_pairs", "multiply_experts", "gated", "add_experts"}
LORA = {"spread_adapters", "shrink_lora", "expand_lora"}


def compile_parts(cache, architecture, *parts):
    """Returns the kernels' names. It takes a process of its own, since this one may be interpreting them."""
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", architecture, *parts]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


@pytest.mark.parametrize("architecture", ["90", pytest.param("80", marks=pytest.mark.full)])
def test_every_kernel_compiles(architecture, tmp_path):
    assert (
        compile_parts(tmp_path, architecture, "model", "quantized", "step", "delta_net") > MODEL | QUANTIZED | DELTA_NET
    )


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["90", "80"])
@pytest.mark.parametrize(
    ("part", "kernels"), [("every_format", QUANTIZED), ("experts", EXPERTS), ("pooled", MODEL), ("lora", LORA)]
)
def test_each_further_part_compiles(part, kernels, architecture, tmp_path):
    assert compile_parts(tmp_path, architecture, part) == kernels
