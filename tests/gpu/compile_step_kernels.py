"""Compiles each launch of the step's start-up check at Llama 3's vocabulary, in place of running it."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from outrider.kernels.cuda.step import check, jit
from outrider.kernels.cuda.step.kernels import TritonStepKernels

SHARED_MEMORY = 99 << 10  # of a block, on the smallest GPUs of these generations
VOCAB_SIZE = 128256
variants = {}


def note_launch(kernel, *values, grid, warmup, **options):
    arguments = dict(zip(kernel.arg_names, values, strict=True))
    constants = {param.name: arguments[param.name] for param in kernel.params if param.is_constexpr}
    signature = {name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names}
    variants[repr((kernel.__name__, signature, constants))] = ASTSource(kernel, signature, constants), options


def main():
    with mock.patch.object(JITFunction, "run", note_launch):
        kernels = TritonStepKernels(torch.device("cpu"), 64, 16, VOCAB_SIZE)
        check.run_step(kernels, torch.zeros(8, VOCAB_SIZE, dtype=torch.bfloat16), 2, 8)
    assert {source.fn for source, _ in variants.values()} == set(jit._KERNELS)
    for source, options in variants.values():
        for number in (80, 90):
            compiled = triton.compile(source, GPUTarget("cuda", number, 32), options)
            assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY
            print(f"{source.name}:sm_{number}")


main()
