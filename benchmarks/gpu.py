"""A random model of Llama 8B's shape, beside transformers: one pass at a time. It is part of `make gpu-check`.

Without a GPU it runs a toy under Triton's interpreter, which shows only that this script works.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ |= {"TRITON_INTERPRET": "1", "OUTRIDER_KERNELS": "triton"}  # before transformers imports Triton

from bandwidth import count_bytes_read, measure_bandwidth  # noqa: E402
from dummy_models import LLAMA_8B, llama_config  # noqa: E402
from gpu_quantized import print_quantized_products  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

from outrider.config import EngineConfig  # noqa: E402
from outrider.core.batch import ForwardBatch, SequenceInput  # noqa: E402
from outrider.core.block_manager import count_blocks  # noqa: E402
from outrider.kernels.backend import Backend  # noqa: E402
from outrider.kernels.select import choose_backend  # noqa: E402
from outrider.models.config import ModelConfig  # noqa: E402
from outrider.models.config_reader import read_config  # noqa: E402
from outrider.models.dummy_weights import RandomWeights  # noqa: E402
from outrider.runner.model_runner import LocalModelRunner  # noqa: E402
from outrider.tree import ROOT  # noqa: E402

MODEL = LLAMA_8B if ON_GPU else llama_config(64, 32, 32, 1, 2, 1)
CONTEXTS, REPEATS = ((512, 8192), 30) if ON_GPU else ((4,), 1)
CHUNK = 512 if ON_GPU else 4  # of a prefill


def median_seconds(work: Callable[[], object]) -> float:
    """The work must wait for the device itself. Its first run is left out."""
    times = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def time_outrider(config: ModelConfig, backend: Backend) -> dict[tuple[int, int], float]:
    """Returns the seconds of a forward pass, by context length and batch tokens."""
    length = CONTEXTS[-1] + max(16, CHUNK)
    blocks, seconds = range(count_blocks(length)), {}
    runner = LocalModelRunner(RandomWeights(config, backend.device), backend, len(blocks), length)
    for start in range(0, CONTEXTS[-1], CHUNK):
        runner.execute([SequenceInput([1] * CHUNK, start, blocks, 0)])

    def run(batch: ForwardBatch) -> None:
        backend.to_host(runner.submit(batch)[:, :1])

    for context in CONTEXTS:
        trees = [SequenceInput([1] * count, context, blocks, count, range(ROOT, count - 2)) for count in (1, 8)]
        for sequence in (*trees, SequenceInput([1] * CHUNK, context, blocks, 1)):
            batch = backend.upload_batch(ForwardBatch.of([sequence]))
            seconds[context, len(sequence.tokens)] = median_seconds(partial(run, batch))
    return seconds


def time_transformers(backend: Backend) -> float:
    """Seconds a token at the first context."""
    with backend.device:
        model = AutoModelForCausalLM.from_config(MODEL, dtype=backend.dtype).eval()
    prompt, times = torch.ones(1, CONTEXTS[0], dtype=torch.long, device=backend.device), []
    for count in (2, 2, 2 + 2 * REPEATS):
        started = time.perf_counter()
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()
        times.append(time.perf_counter() - started)
    return (times[2] - times[1]) / (2 * REPEATS)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        MODEL.save_pretrained(folder)
        config = read_config(Path(folder))
    backend = choose_backend(EngineConfig(threads=1), torch.bfloat16)
    backend.check([config])
    device = torch.cuda.get_device_name() if ON_GPU else "No GPU: a toy model, whose times mean nothing"
    print(f"{device}; {backend.name} kernels, {backend.dtype}")
    bandwidth = measure_bandwidth(backend.device)
    seconds = time_outrider(config, backend)
    invariant = choose_backend(EngineConfig(threads=1, deterministic=True), torch.bfloat16)
    invariant_seconds = time_outrider(config, invariant)
    their_seconds = time_transformers(backend)
    print(f"A plain read: {bandwidth / 1e9:.0f} GB/s")
    print(f"transformers at {CONTEXTS[0]} tokens: {1000 * their_seconds:.2f} ms a token")
    for context in CONTEXTS:
        one, eight = seconds[context, 1], seconds[context, 8]
        share = count_bytes_read(MODEL, context) / one / bandwidth
        print(
            f"Outrider at {context} tokens: {1000 * one:.2f} ms a token, {share:.0%} of that read (aim: 75%)", end="; "
        )
        print(f"8 tokens cost {eight / one:.2f} times as much (aim: 1.15)")
        print(f"  A prefill runs at {CHUNK / seconds[context, CHUNK]:.0f} tokens a second")
        ratios = (f"{invariant_seconds[context, n] / seconds[context, n]:.2f} for {n}" for n in (1, 8, CHUNK))
        print(f"  --deterministic multiplies the time by {', '.join(ratios)} tokens")
    print_quantized_products(backend, bandwidth)


if __name__ == "__main__":
    main()
