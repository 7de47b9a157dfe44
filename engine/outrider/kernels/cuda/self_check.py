"""Before the Triton kernels serve, they must agree with torch on a small model with the real one's heads."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.core.block_manager import cache_slot, count_blocks
from outrider.core.page_pool import PoolSize
from outrider.errors import StartupError, first_line
from outrider.kernels.backend import Backend
from outrider.kernels.reference.backend import TorchBackend
from outrider.models.config import Activation, LayerSpec, ModelConfig, MoeSpec
from outrider.models.decoder import NO_SKIPS, Decoder
from outrider.models.dummy_weights import RandomWeights
from outrider.models.ops import MoeLayer
from outrider.models.weight_loader import WeightLoader
from outrider.tree import ROOT

TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.06}
_CONTEXT, _VOCAB_SIZE = 140, 96  # long enough for prefill tiles, and to be split
_INTERPRETED_CONTEXT = 24  # the interpreter takes a while for each token
_WIDTH, _NUM_EXPERTS, _WINDOW = 64, 3, 20


def find_fault(backend: Backend, config: ModelConfig) -> str | None:
    """Says what is wrong with the back end's kernels, or returns None."""
    # Each kind of layer that the model has, and at least one with a window and one without.
    kinds = list(dict.fromkeys(map(_shrink, config.layers)))
    attending = [kind for kind in kinds if kind.delta_net is None]
    owners = [kind for kind in kinds if kind.kv_source is None]
    owners += [replace(kind, sliding_window=_WINDOW) for kind in attending[:1]]
    readers = [
        replace(kind, kv_source=owners.index(_shrink(config.layers[kind.kv_source])))
        for kind in kinds
        if kind.kv_source is not None
    ]
    layers, input_size = (*owners, *readers), min(config.layer_input_size, 16)
    sizes = {"vocab_size": _VOCAB_SIZE, "hidden_size": _WIDTH, "layer_input_size": input_size}
    small = replace(config, layers=layers, embedding_multiplier=1.0, norm_offset=0.0, **sizes)  # type: ignore[arg-type]
    reference = TorchBackend(backend.device, backend.dtype, backend.threads)
    mixtures = dict.fromkeys((layer.moe, layer.activation) for layer in config.layers if layer.moe)
    slides = any(layer.sliding_window for layer in config.layers)
    try:
        results = [(_run(backend, small, has_pools=slides), _run(reference, small))]
        results += [(_route(backend, small, *each), _route(reference, small, *each)) for each in mixtures]
    except Exception as error:  # no Triton, no compiler, or a GPU that it does not know
        return f"they cannot run: {first_line(error)}"
    for ours, theirs in results:
        error_size = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        if not error_size < TOLERANCES[backend.dtype]:
            return f"they differ from torch by {error_size:.1%} on a small input"
    return None


def refuse(fault: str | None) -> None:
    """It does not fall back to torch by itself, because there a GPU is tens of times slower."""
    if fault:
        raise StartupError(
            f"the Triton kernels failed their check: {fault}; OUTRIDER_KERNELS=torch runs without them, slowly"
        )


def _shrink(layer: LayerSpec) -> LayerSpec:
    """With random weights, a model's own small multipliers would hide a wrong attention below the tolerance."""
    scale = layer.head_dim**-0.5
    if (
        moe := layer.moe
    ):  # Each token takes every expert, or rounding could choose another one. `_route` checks choices.
        sizes = {"intermediate_size": _WIDTH, "shared_size": min(moe.shared_size, _WIDTH)}
        layer = replace(layer, moe=replace(moe, num_experts=_NUM_EXPERTS, top_k=_NUM_EXPERTS, **sizes))  # type: ignore[arg-type]
    if net := layer.delta_net:
        num_key_heads = min(net.num_key_heads, 2)
        num_value_heads = net.num_value_heads // net.num_key_heads * num_key_heads
        layer = replace(layer, delta_net=replace(net, num_key_heads=num_key_heads, num_value_heads=num_value_heads))
    return replace(layer, intermediate_size=_WIDTH, sliding_window=None, attention_scale=scale, residual_multiplier=1.0)


def _route(backend: Backend, config: ModelConfig, moe: MoeSpec, activation: Activation) -> np.ndarray:
    """Returns the output of the model's number of experts. Every back end gets the same logits, so ties do no harm."""
    moe, source = replace(moe, intermediate_size=_WIDTH), RandomWeights(config)
    layer = MoeLayer(moe, activation, WeightLoader(source, backend.create_packer(), 0).experts("", moe, _WIDTH), None)
    x, logits = (
        source.read(name, _count_context(backend), width).mul(width**0.5).to(backend.device, backend.dtype)
        for name, width in (("x", _WIDTH), ("logits", moe.num_experts))
    )
    output: np.ndarray = backend.create_kernels().moe(x, logits, layer).float().cpu().numpy()
    return output


def _count_context(backend: Backend) -> int:
    return _CONTEXT if backend.device.type == "cuda" else min(_CONTEXT, _INTERPRETED_CONTEXT)


def _run(backend: Backend, config: ModelConfig, *, has_pools: bool = False) -> np.ndarray:
    """Returns the logits of a prefill without a graph, then of a tree beside another sequence, then of its path."""
    context = _count_context(backend)
    blocks, other_block = list(range(count_blocks(context + 5), 0, -1)), 0
    loader = WeightLoader(RandomWeights(config), backend.create_packer(), context + 5)
    decoder = Decoder(config, loader, shares_embedding=False)
    num_blocks = len(blocks) + 1
    cache = backend.create_cache(config.kv_cache, num_blocks, PoolSize(_WINDOW, num_blocks) if has_pools else None)
    run = backend.compile(partial(decoder.forward, backend.create_kernels(), cache, {}, NO_SKIPS), config.layers, cache)

    def execute(*sequences: SequenceInput) -> np.ndarray:
        return backend.to_host(run(backend.upload_batch(ForwardBatch.of(sequences))))

    prefilled = execute(SequenceInput([token % _VOCAB_SIZE for token in range(context)], 0, blocks, 2))
    backend.capture(run)
    tree = SequenceInput([4, 5, 6, 7, 8], context, blocks, 5, [ROOT, ROOT, 1, 2])
    verified = execute(tree, SequenceInput([1, 2], 0, [other_block], 0))
    slots = np.array([[cache_slot(blocks, context + 1 + node) for node in range(4)]])
    cache.copy_slots(backend.upload(slots[:, 1:]), backend.upload(slots[:, :-1]))
    return np.concatenate([prefilled, verified, execute(SequenceInput([9], context + 4, blocks, 1))])
