"""Before the Triton kernels serve, they must agree with torch on a small model with the real one's heads."""

from dataclasses import replace

import numpy as np
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.errors import first_line
from outrider.kernels.reference import TorchKernels
from outrider.models.config import ModelConfig
from outrider.models.decoder import Decoder
from outrider.models.dummy_weights import RandomWeights
from outrider.params import SamplingParams
from outrider.sampling.sampler import Row, Sampler, SamplingMetadata
from outrider.tree import ROOT, TokenTree

_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.06}
_CONTEXT, _VOCAB_SIZE = 70, 96


def find_fault(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    small = replace(config, vocab_size=_VOCAB_SIZE, hidden_size=64, intermediate_size=64, windows=(None, 20))
    try:
        from outrider.kernels.cuda.kernels import TritonKernels

        ours, theirs = (_run(kind(small, device, dtype)) for kind in (TritonKernels, TorchKernels))
    except Exception as error:  # no Triton, no compiler, or a GPU that it does not know
        return f"they cannot run: {first_line(error)}"
    error_size = float(np.linalg.norm(ours[0] - theirs[0]) / np.linalg.norm(theirs[0]))
    if not error_size < _TOLERANCES[dtype]:
        return f"they differ from torch by {error_size:.1%} on a small input"
    return None if ours[1] else "they sample other tokens than the host does"


def _run(kernels: TorchKernels) -> tuple[np.ndarray, bool]:
    """The logits of a tree beside another sequence, and whether sampling from them gives what the host's would."""
    decoder = Decoder(RandomWeights(kernels.config), kernels, 2 * _CONTEXT, lambda fraction: None)
    kernels.allocate_cache(8)
    blocks, tokens = [4, 0, 3, 1, 2], list(range(_CONTEXT + 1))
    tree = TokenTree([5, 6, 7, 8], [ROOT, ROOT, 0, 2], [0.0] * 4)
    kernels.run(decoder.forward, ForwardBatch([SequenceInput(tokens[:-1], 0, blocks, 1)]))
    verify = SequenceInput([tokens[-1], *tree.tokens], _CONTEXT, blocks, 5, tree.parents)
    other = SequenceInput([1, 2, 3], 0, [7], 0)
    logits = np.array(kernels.run(decoder.forward, ForwardBatch([verify, other])))

    sampler, nodes = Sampler(SamplingParams(), 1, len(tokens), frozenset()), range(ROOT, len(tree))
    read = kernels.run(
        decoder.forward,
        ForwardBatch([replace(verify, sampling=SamplingMetadata(sampler, tokens, tree, nodes)), other]),
    )

    def draw(row: Row, node: int) -> int:
        return sampler.draw(row, tokens, tree.tokens_to(node))

    return logits, list(map(draw, read, nodes)) == list(map(draw, logits, nodes))
