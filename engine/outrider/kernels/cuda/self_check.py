"""Before the Triton kernels serve, they must agree with torch on a small model with the real one's heads."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.errors import first_line
from outrider.kernels.backend import Backend
from outrider.kernels.reference.backend import TorchBackend
from outrider.models.config import LayerSpec, ModelConfig
from outrider.models.decoder import NO_SKIPS, Decoder
from outrider.models.dummy_weights import RandomWeights
from outrider.models.weights import WeightLoader
from outrider.params import SamplingParams
from outrider.sampling.sampler import Sampler
from outrider.tree import ROOT, TokenTree

_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.06}
_CONTEXT, _VOCAB_SIZE = 70, 96


def find_fault(backend: Backend, config: ModelConfig) -> str | None:
    """Says what is wrong with the back end's kernels, or returns None."""
    # Each kind of layer that the model has, and at least one with a window and one without.
    kinds = list(dict.fromkeys(map(_shrink, config.layers)))
    layers = (*kinds, replace(kinds[0], sliding_window=20))
    small = replace(config, vocab_size=_VOCAB_SIZE, hidden_size=64, layers=layers, embedding_multiplier=1.0)
    reference = TorchBackend(backend.device, backend.dtype, backend.threads)
    try:
        (ours, samples_agree), (theirs, _) = _run(backend, small), _run(reference, small)
    except Exception as error:  # no Triton, no compiler, or a GPU that it does not know
        return f"they cannot run: {first_line(error)}"
    error_size = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    if not error_size < _TOLERANCES[backend.dtype]:
        return f"they differ from torch by {error_size:.1%} on a small input"
    return None if samples_agree else "they sample other tokens than the host does"


def _shrink(layer: LayerSpec) -> LayerSpec:
    """With random weights, a model's own small multipliers would hide a wrong attention below the tolerance."""
    scale = layer.head_dim**-0.5
    return replace(layer, intermediate_size=64, sliding_window=None, attention_scale=scale, residual_multiplier=1.0)


def _run(backend: Backend, config: ModelConfig) -> tuple[np.ndarray, bool]:
    """Returns the logits of a tree beside another sequence, and whether the device samples what the host would."""
    loader = WeightLoader(RandomWeights(config), backend.create_packer(), 2 * _CONTEXT)
    decoder, cache = Decoder(config, loader, shares_embedding=False), backend.create_cache(config.kv_cache, 8)
    run = backend.compile(partial(decoder.forward, backend.create_kernels(), cache, {}, NO_SKIPS), config.layers, cache)
    blocks, tokens = [4, 0, 3, 1, 2], list(range(_CONTEXT + 1))
    tree = TokenTree([5, 6, 7, 8], [ROOT, ROOT, 0, 2], [0.0] * 4)
    run(ForwardBatch([SequenceInput(tokens[:-1], 0, blocks, 1)]))
    verify = SequenceInput([tokens[-1], *tree.tokens], _CONTEXT, blocks, 5, tree.parents)
    other = SequenceInput([1, 2, 3], 0, [7], 0)
    logits = np.array(run(ForwardBatch([verify, other])))

    sampler, nodes = Sampler(SamplingParams(), 1, len(tokens), frozenset()), range(ROOT, len(tree))
    sampled = run(ForwardBatch([replace(verify, sampling=SamplingMetadata(sampler, tokens, tree, nodes)), other]))

    def draw(row: np.ndarray, node: int) -> int:
        return sampler.draw(row, tokens, tree.tokens_to(node))

    return logits, list(map(draw, sampled, nodes)) == list(map(draw, logits, nodes))
