"""The target's perplexity on a text, with and without --quantize int8: `python benchmarks/perplexity.py FILE`.

As llama.cpp's llama-perplexity does, it cuts the text into windows of 512 tokens and scores the second half of each.
"""

import math
import sys
from pathlib import Path

import numpy as np

from outrider.config import EngineConfig
from outrider.core.batch import SequenceInput
from outrider.core.block_manager import count_blocks
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.weight_format import WeightFormat
from outrider.runner.model_runner import LocalModelRunner
from outrider.sampling.sampler import log_softmax
from outrider.text.tokenizer import Tokenizer
from outrider_cluster.config.settings import DEFAULT_TARGET
from outrider_services.tools.terminal import print_table

WINDOW, SCORED = 512, 255


def main(path: str) -> None:
    checkpoint, blocks = Checkpoint(DEFAULT_TARGET), range(count_blocks(WINDOW))
    backend = choose_backend(EngineConfig(device="cpu"), checkpoint.dtype)
    runners = [
        LocalModelRunner(checkpoint, backend, len(blocks), WINDOW, quantization=quantization)
        for quantization in (None, WeightFormat.INT8)
    ]
    tokens, scores = Tokenizer(checkpoint.folder).encode(Path(path).read_text()), []
    for start in range(0, len(tokens) - WINDOW + 1, WINDOW):
        window = tokens[start : start + WINDOW]
        logits = [runner.execute([SequenceInput(window[:-1], 0, blocks, SCORED)])[0] for runner in runners]
        for token, *rows in zip(window[-SCORED:], *logits, strict=True):
            whole, rounded = map(log_softmax, rows)
            divergence = np.exp(whole) @ (whole - rounded)
            scores.append((whole[token], rounded[token], divergence, whole.argmax() == rounded.argmax()))
    whole, rounded, divergence, agreement = np.mean(scores, axis=0)
    row = [len(scores), f"{math.exp(-whole):.4f}", f"{math.exp(-rounded):.4f}", f"{divergence:.5f}", f"{agreement:.3f}"]
    print_table(["Tokens", "bf16", "int8", "KL divergence", "Same first choice"], [row])


if __name__ == "__main__":
    main(*sys.argv[1:])
