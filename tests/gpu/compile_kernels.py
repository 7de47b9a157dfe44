"""Compiles each launch of a model with Llama 8B's heads, in place of running it. It needs no GPU."""

from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from outrider.core.batch import SequenceInput
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.cuda.tiling import MIN_PREFILL_PASS
from outrider.models.config import LayerSpec, ModelConfig, RopeSpec
from outrider.models.dummy_weights import RandomWeights
from outrider.runner.model_runner import LocalModelRunner

SHARED_MEMORY = 99 << 10  # of a block, on the smallest GPUs of these generations
PIPELINED = ("attend", "attend_by_position", "multiply")


def compile_launch(kernel, *values, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages", "enable_fp_fusion") if name in named}
    arguments = dict(zip(kernel.arg_names, values, strict=False)) | named
    constants = {
        param.name: arguments[param.name]
        for param in kernel.params
        if param.is_constexpr or arguments[param.name] is None
    }
    signature = {name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names}
    aligned = {
        (param.num,): [["tt.divisibility", 16]]
        for param in kernel.params
        if signature[param.name][0] == "*" and not (param.do_not_specialize or param.do_not_specialize_on_alignment)
    }
    for number in (80, 90):
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", number, 32), options)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY, kernel.__name__
        assert kernel.__name__ not in PIPELINED or "cp.async.cg" in compiled.asm["ptx"], kernel.__name__
        print(f"{kernel.__name__}:sm_{number}")


def main():
    sizes = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "intermediate_size": 2048, "attention_scale": 0.1}
    layers = LayerSpec(**sizes, rope=RopeSpec((0.5,) * 64), qk_norm=True), LayerSpec(**sizes, rope=None)
    config = ModelConfig(vocab_size=4096, hidden_size=256, max_positions=16, norm_epsilon=1e-5, layers=layers)
    for deterministic in (False, True):
        backend = TritonBackend(torch.device("cpu"), torch.bfloat16, 1, deterministic)
        with mock.patch.object(torch, "empty", torch.zeros):  # no kernel fills in the indices that torch then reads
            runner = LocalModelRunner(RandomWeights(config), backend, 1, 16)
        with mock.patch.object(JITFunction, "run", compile_launch):
            runner.execute([SequenceInput([1], 0, [0], 1)] * MIN_PREFILL_PASS)
            runner.copy_slots(*backend.upload(np.zeros((2, 1, 1), np.int64)))


if __name__ == "__main__":
    main()
