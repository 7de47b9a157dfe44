"""How far quantized models are from the default target in bfloat16: `python benchmarks/perplexity.py FILE MODEL...`.

A model is int8, int4, a target's name, or a .logits file from `llama-perplexity -c 512 --save-all-logits` on the same
text. As that program does, this cuts the text into windows of 512 tokens and scores the second half of each.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outrider.config import EngineConfig
from outrider.core.batch import SequenceInput
from outrider.core.block_manager import count_blocks
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.quantizers import QUANTIZATIONS
from outrider.runner.model_runner import LocalModelRunner
from outrider.sampling.sampler import log_softmax
from outrider.text.tokenizer import Tokenizer
from outrider_cluster.config.settings import DEFAULT_TARGET
from outrider_services.tools.terminal import print_table

WINDOW, SCORED = 512, 255
BLOCKS = range(count_blocks(WINDOW))


def compute_logits(model: str, windows: NDArray[np.int64], threads: int | None) -> Iterator[NDArray[np.float32]]:
    checkpoint = Checkpoint(DEFAULT_TARGET if model in QUANTIZATIONS else model)
    backend = choose_backend(EngineConfig(device="cpu", threads=threads), checkpoint.dtype)
    runner = LocalModelRunner(checkpoint, backend, len(BLOCKS), WINDOW, quantization=QUANTIZATIONS.get(model))
    for window in windows:
        yield runner.execute([SequenceInput(window[:-1].tolist(), 0, BLOCKS, SCORED)])[0]


def read_logits(path: str, windows: NDArray[np.int64]) -> Iterator[NDArray[np.float32]]:
    """The file raises logits that are over 16 below the largest to that level, which can only lower a divergence."""
    with Path(path).open("rb") as file:
        _, vocab_size, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        if not np.array_equal(np.fromfile(file, np.int32, count * WINDOW)[: windows.size], windows.ravel()):
            raise SystemExit(f"{path} was made from other tokens")
        row = np.dtype([("step", np.float32), ("least", np.float32), ("steps", np.uint16, vocab_size + vocab_size % 2)])
        for _ in windows:
            rows = np.fromfile(file, row, SCORED)
            yield rows["steps"][:, :vocab_size] * rows["step"][:, None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--windows", type=int, default=40)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    tokens = Tokenizer(Checkpoint(DEFAULT_TARGET).folder).encode(options.file.read_text())
    windows = np.reshape(tokens[: min(options.windows, len(tokens) // WINDOW) * WINDOW], (-1, WINDOW))
    models = [DEFAULT_TARGET, *options.models]
    sources = [
        read_logits(model, windows) if model.endswith(".logits") else compute_logits(model, windows, options.threads)
        for model in models
    ]
    scores = []  # [tokens, models, 3]
    for window, *logits in zip(windows, *sources, strict=True):
        for token, *rows in zip(window[-SCORED:], *logits, strict=True):
            whole, *_ = logprobs = [log_softmax(row) for row in rows]
            scores.append(
                [(each[token], np.exp(whole) @ (whole - each), each.argmax() == whole.argmax()) for each in logprobs]
            )
    by_window = np.reshape(scores, (len(windows), SCORED, len(models), 3)).mean(1)
    errors = 1.96 * by_window[..., 1].std(0, ddof=1) / math.sqrt(len(windows))
    rows = [
        [model, len(scores), f"{math.exp(-logprob):.3f}", f"{divergence:.5f} ± {error:.5f}", f"{agreement:.3f}"]
        for model, (logprob, divergence, agreement), error in zip(models, by_window.mean(0), errors, strict=True)
    ]
    print_table(["Model", "Tokens", "Perplexity", "KL divergence", "Same top token"], rows)


if __name__ == "__main__":
    main()
