"""What a forward pass of each default model costs, by its batch tokens: `python benchmarks/passes.py`."""

import statistics
import time

from outrider.config import EngineConfig
from outrider.core.batch import SequenceInput
from outrider.core.block_manager import count_blocks
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.weight_format import WeightFormat
from outrider.runner.model_runner import LocalModelRunner
from outrider.tree import ROOT
from outrider_cluster.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET
from outrider_services.tools.terminal import print_table

CONTEXT, ROUNDS = 128, 15
TREE_TOKENS, PROMPT_TOKENS = (1, 4, 8, 12, 16, 32), 256
BLOCKS = range(count_blocks(CONTEXT + PROMPT_TOKENS))


def load(name: str, as_int8: bool) -> LocalModelRunner:
    checkpoint = Checkpoint(name)
    backend = choose_backend(EngineConfig(device="cpu"), checkpoint.dtype)
    quantization = WeightFormat.INT8 if as_int8 else None
    return LocalModelRunner(checkpoint, backend, len(BLOCKS), CONTEXT + PROMPT_TOKENS, quantization=quantization)


def main() -> None:
    models = {"Target": DEFAULT_TARGET, "Draft": DEFAULT_DRAFT}
    runners = {
        f"{role}, {kind}": load(name, kind == "int8") for role, name in models.items() for kind in ("bf16", "int8")
    }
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
    main()
