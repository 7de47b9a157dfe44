"""Compiles each launch of a model with Llama 8B's heads, in place of running it. It needs no GPU."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from outrider.core.batch import SequenceInput
from outrider.kernels.cuda.backend import TritonBackend
from outrider.models.config import LayerSpec, ModelConfig, RopeSpec
from outrider.models.dummy_weights import RandomWeights
from outrider.params import SamplingParams
from outrider.runner.model_runner import LocalModelRunner
from outrider.sampling.sampler import Sampler, SamplingMetadata
from outrider.tree import ROOT, TokenTree

SHARED_MEMORY = 99 << 10  # of a block, on the smallest GPUs of these generations


def compile_launch(kernel, *values, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    arguments = dict(zip(kernel.arg_names, values, strict=False)) | named
    constants = {param.name: arguments[param.name] for param in kernel.params if param.is_constexpr}
    signature = {name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    for number in (80, 90):
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", number, 32), options)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY
        print(f"{kernel.__name__}:sm_{number}")


def main():
    sizes = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "intermediate_size": 64, "attention_scale": 0.1}
    layers = LayerSpec(**sizes, rope=RopeSpec((0.5,) * 64), qk_norm=True), LayerSpec(**sizes, rope=None)
    config = ModelConfig(vocab_size=128, hidden_size=64, max_positions=16, norm_epsilon=1e-5, layers=layers)
    runner = LocalModelRunner(RandomWeights(config), TritonBackend(torch.device("cpu"), torch.bfloat16, 1), 1, 16)
    sampling = SamplingMetadata(Sampler(SamplingParams(), 0, 1, frozenset()), [1], TokenTree(), [ROOT])
    with mock.patch.object(JITFunction, "run", compile_launch):
        for num_tokens in (1, 16):  # with its context split, and not
            runner.execute([SequenceInput([1] * num_tokens, 0, [0], 1, (), sampling)])


main()
