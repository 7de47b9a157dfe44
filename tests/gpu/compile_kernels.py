"""Compiles the kernels at a real model's sizes. The arguments are an architecture, then the parts to compile."""

import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.core.page_pool import PoolSize
from outrider.kernels.cuda import lora
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.cuda.batch_metadata import Buffers, TritonBatch
from outrider.kernels.cuda.delta_net import run_delta_net
from outrider.kernels.cuda.quantized import linear
from outrider.kernels.cuda.step import check, jit
from outrider.kernels.cuda.step.kernels import TritonStepKernels
from outrider.kernels.cuda.tiling import MIN_PREFILL_PASS, Tile, Tiling
from outrider.models.config import DeltaNetSpec, LayerSpec, ModelConfig, RopeSpec
from outrider.models.dummy_weights import RandomWeights
from outrider.models.kv_cache import StateLayerCache
from outrider.models.lora_stack import LoraStack, Update
from outrider.models.ops import DeltaNetLayer
from outrider.models.weight_format import CODES, WeightFormat
from outrider.runner.model_runner import LocalModelRunner
from tests.gpu.compiler import SHARED_MEMORY, compiling, count_spilled_bytes
from tests.mixtures import REORDERED, Mixture
from tests.quantized import random_weight

CPU = torch.device("cpu")
PIPELINED = ("attend", "attend_by_position", "multiply", "multiply_quantized")
HOPPERS_SHARED_MEMORY = 227 << 10
SPILLED_BYTES = {90: 0, 80: 8}  # on Ampere, a prefill of Q6_K is two registers short
VOCAB_SIZE = 128256


def check_kernel(compiled, constants):
    is_wide = constants.get("FEATURES") == linear._WIDE.features
    assert compiled.metadata.shared <= (HOPPERS_SHARED_MEMORY if is_wide else SHARED_MEMORY), (compiled.name, constants)
    assert compiled.name not in PIPELINED or "cp.async.cg" in compiled.asm["ptx"], (compiled.name, constants)
    assert compiled.name != "run_recurrence" or not count_spilled_bytes(compiled), constants
    if compiled.name == "multiply_experts":
        assert count_spilled_bytes(compiled) <= SPILLED_BYTES[compiled.metadata.target.arch], constants
        assert "mma" in compiled.asm["ptx"] and "cp.async" in compiled.asm["ptx"], constants
    if compiled.name == "multiply_quantized":
        assert count_spilled_bytes(compiled) <= SPILLED_BYTES[compiled.metadata.target.arch], constants
        assert "mma" in compiled.asm["ptx"], constants
        assert ".ftz" not in compiled.asm["ptx"], constants  # the smallest float codes pass through subnormals
        # Shared memory gets the codes, and never the weights that they stand for.
        assert "ttg.local_store" not in compiled.asm["ttgir"], constants


def compile_model(architecture, window=None):
    """With Llama 8B's heads."""
    sizes = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "intermediate_size": 2048, "attention_scale": 0.1}
    layers = LayerSpec(**sizes, rope=RopeSpec((0.5,) * 64), qk_norm=True), LayerSpec(**sizes, rope=None)
    if window:  # in a pool
        layers = (replace(layers[0], sliding_window=window),)
    config = ModelConfig(vocab_size=4096, hidden_size=256, max_positions=16, norm_epsilon=1e-5, layers=layers)
    patch = compiling(architecture, check_kernel)
    for deterministic in (False, True):
        backend = TritonBackend(CPU, torch.bfloat16, 1, deterministic)
        with mock.patch.object(torch, "empty", torch.zeros):  # no kernel fills in the indices that torch then reads
            runner = LocalModelRunner(RandomWeights(config), backend, 1, 16, pools=window and PoolSize(window, 1))
        with patch:
            runner.execute([SequenceInput([1], 0, [0], 1)] * MIN_PREFILL_PASS)
            runner.copy_slots(*backend.upload(np.zeros((2, 1, 1), np.int64)))


def compile_delta_net(architecture):
    """With Qwen3.5 27B's heads."""
    spec, tiling = DeltaNetSpec(16, 48, 128, 128, 4), Tiling(Tile(32, 8, 4, 1), None, 64, 0)
    batch = TritonBatch(Buffers.allocate(tiling, 1, 1, CPU), tiling, 1, 1, 0)
    floats, inputs, pages = (torch.zeros(1, 1, dtype=each) for each in (torch.float32, torch.bfloat16, torch.int64))
    with compiling(architecture, check_kernel):
        layer = DeltaNetLayer(spec, floats, floats, floats, floats, 1e-6)
        run_delta_net(batch, inputs, layer, StateLayerCache(inputs, floats, pages, pages))


def compile_step(architecture):
    """The launches of the start-up check, at Llama 3's vocabulary."""
    names = set()
    with compiling(architecture, lambda compiled, constants: names.add(compiled.name) or check_kernel(compiled, {})):
        kernels = TritonStepKernels(CPU, 64, 16, VOCAB_SIZE)
        check.run_step(kernels, torch.zeros(8, VOCAB_SIZE, dtype=torch.bfloat16), 2, 8)
    assert names == {kernel.__name__ for kernel in jit._KERNELS}


def compile_quantized(cases, architecture):
    """Each case is a format, a group size, and numbers of rows. Those with zeros get a bias and an order."""
    packer = TritonBackend(CPU, torch.bfloat16, 1).create_packer()
    with compiling(architecture, check_kernel), mock.patch.object(linear, "is_hopper", lambda _: architecture == 90):
        for weight_format, group_size, counts in cases:
            weight = random_weight(weight_format, 1024, 1024, group_size)
            if weight.zeros is not None:
                weight = replace(weight, bias=torch.ones(1024), input_order=torch.arange(1024).flip(0))
            packed = packer.pack_linear([weight])
            packed.embed(torch.zeros(1, dtype=torch.int64))
            for count in counts:
                packed.multiply(torch.zeros(count, 1024))


def compile_experts(architecture):
    """In each size of block. The quantized ones get biases and scales."""
    backends = [TritonBackend(CPU, torch.bfloat16, 1, deterministic) for deterministic in (False, True)]
    with compiling(architecture, check_kernel):
        for kind in (WeightFormat.DENSE, WeightFormat.MXFP4, WeightFormat.FP8, WeightFormat.Q6_K, REORDERED):
            mixture = Mixture([kind], 256, 256, num_experts=32, top_k=4, bias=kind is not WeightFormat.DENSE)
            layer = mixture.pack(backends[0].create_packer())
            for backend, count in ((backends[0], 1), (backends[0], 1024), (backends[1], 1)):
                x = torch.zeros(count, 256, dtype=torch.bfloat16)
                backend.create_kernels().moe(x, x[:, :32], layer)


def compile_lora(architecture):
    """On all tokens, and on those that need logits."""
    stack = LoraStack.pack([[Update(torch.zeros(16, 4096), torch.zeros(1024, 16), 0)] * 3], CPU, torch.bfloat16)
    x, adapters = torch.zeros(1, 4096, dtype=torch.bfloat16), lora.TokenAdapters(1, CPU)
    batch = TritonBackend(CPU, torch.bfloat16, 1).upload_batch(
        ForwardBatch.of([SequenceInput([1], 0, [0], 1, adapter=1)])
    )
    with compiling(architecture, check_kernel):
        adapters.fill(batch)
        for logit_rows in (None, batch.logit_rows):
            lora.add_updates(adapters.numbers, logit_rows, x, x, stack)


SOME = [(WeightFormat.Q6_K, None, [1]), (WeightFormat.UINT4, 128, [1]), (WeightFormat.FP8, 128, [1024])]
ALL = [(each, size, [1, 32, 64, 128, 1024]) for each in CODES for size in (32, 128)]
PARTS = {
    "model": compile_model,
    "pooled": partial(compile_model, window=8),
    "delta_net": compile_delta_net,
    "step": compile_step,
    "lora": compile_lora,
    "quantized": partial(compile_quantized, SOME),
    "experts": compile_experts,
    "every_format": partial(compile_quantized, ALL),
}

if __name__ == "__main__":
    for part in sys.argv[2:]:
        PARTS[part](int(sys.argv[1]))
