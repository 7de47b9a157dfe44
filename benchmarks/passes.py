"""What a forward pass costs, by its batch tokens: `python benchmarks/passes.py MODEL[=int8|=int4]...`."""

import statistics
import sys
import time

from outrider.config import EngineConfig
from outrider.core.batch import SequenceInput
from outrider.core.block_manager import count_blocks
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.quantizers import QUANTIZATIONS
from outrider.runner.model_runner import LocalModelRunner
from outrider.tree import ROOT
from outrider_services.tools.terminal import print_table

CONTEXT, ROUNDS = 128, 7
TREE_TOKENS, PROMPT_TOKENS = (1, 2, 4, 8, 16, 32), 256
BLOCKS = range(count_blocks(CONTEXT + PROMPT_TOKENS))


def load(model: str) -> LocalModelRunner:
    name, _, precision = model.partition("=")
    checkpoint, quantization = Checkpoint(name), QUANTIZATIONS[precision] if precision else None
    backend = choose_backend(EngineConfig(device="cpu"), checkpoint.dtype)
    return LocalModelRunner(checkpoint, backend, len(BLOCKS), CONTEXT + PROMPT_TOKENS, quantization=quantization)


def main(*models: str) -> None:
    runners = {model: load(model) for model in models}
    passes = [SequenceInput(range(count), CONTEXT, BLOCKS, count, range(ROOT, count - 2)) for count in TREE_TOKENS]
    passes.append(SequenceInput(range(PROMPT_TOKENS), 0, BLOCKS, 1))
    times: dict[str, list[list[float]]] = {name: [[] for _ in passes] for name in runners}
    for _ in range(ROUNDS):
        for name, runner in runners.items():
            for sequence, its_times in zip(passes, times[name], strict=True):
                started = time.perf_counter()
                runner.execute([sequence])
                its_times.append(1000 * (time.perf_counter() - started))
    rows = [[name, *(f"{statistics.median(each):.1f}" for each in by_pass)] for name, by_pass in times.items()]
    print_table(["Median ms", *map(str, TREE_TOKENS), f"A prompt of {PROMPT_TOKENS}"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
