"""Times `Engine.step` on a GPU, with dummy weights of Llama 8B's and 1B's shapes. It is part of `make gpu-check`.

Wall time is taken over some steps, and the GPU's busy time over the next ones, because the profiler slows the host.
Without a GPU it runs toys on the CPU, which shows only that this script works.
"""

import gc
import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from dummy_models import LLAMA_1B, LLAMA_8B, drawing_weights, llama_config, write_checkpoint
from torch.profiler import ProfilerActivity, profile

from outrider import Engine, SamplingParams

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LARGE = LLAMA_8B if ON_GPU else llama_config(512, 128, 64, 2, 4, 2)
SMALL = LLAMA_1B if ON_GPU else llama_config(512, 64, 64, 1, 4, 2)
PROMPT_TOKENS, WARM_STEPS, TIMED_STEPS, PROFILED_STEPS = (512, 30, 60, 15) if ON_GPU else (8, 1, 2, 1)
SAMPLING = {"greedy": SamplingParams(temperature=0), "top_p": SamplingParams(temperature=1, top_p=0.9)}
ROW = "| {} | {} | {} | {} | {} | {} | {} | {} |"


def run_steps(engine: Engine, count: int) -> int:
    """Returns how many tokens they emitted."""
    return sum(len(output.token_ids) for _ in range(count) for output in engine.step())


def measure_busy_seconds(engine: Engine) -> float:
    """The time that the GPU spends in kernels and copies, for each step."""
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as trace:
        run_steps(engine, PROFILED_STEPS)
    return sum(event.self_device_time_total for event in trace.key_averages()) / 1e6 / PROFILED_STEPS


def measure_case(engine: Engine, params: SamplingParams, num_requests: int, rng: np.random.Generator) -> list[str]:
    prompts = rng.integers(LARGE.vocab_size, size=(num_requests, PROMPT_TOKENS)).tolist()
    ids = [engine.add_request(prompt, replace(params, seed=seed)) for seed, prompt in enumerate(prompts)]
    while engine.stats()["queued_tokens"]:
        engine.step()
    run_steps(engine, WARM_STEPS)
    started = time.perf_counter()
    num_tokens = run_steps(engine, TIMED_STEPS)
    seconds = time.perf_counter() - started
    busy_seconds = measure_busy_seconds(engine)
    stats = engine.stats()
    if stats["error"] or any(reasons.get("failed") for reasons in stats["controller"]["fallbacks"].values()):
        raise SystemExit(f"a drafter failed, so these would be the times of plain decoding: {stats['error']}")
    if stats["running"] != num_requests:
        raise SystemExit("a request ended or was preempted while it was timed")
    for request_id in ids:
        engine.abort(request_id)
    milliseconds = [f"{1000 * each:.2f}" for each in (seconds / TIMED_STEPS, busy_seconds)]
    return [*milliseconds, f"{num_tokens / TIMED_STEPS / num_requests:.2f}", f"{num_tokens / seconds:,.0f}"]


def measure_engine(name: str, target: Path, draft: Path | None) -> None:
    with drawing_weights(DEVICE, SMALL.hidden_size):
        engine = Engine(target, draft, device=DEVICE, max_model_len=4096, learn=False, owns_gpu=True)
    rng = np.random.default_rng(0)
    for num_requests, sampling, speculation in itertools.product((1, 64), SAMPLING, ("off", "auto")):
        params = replace(SAMPLING[sampling], speculation=speculation, ignore_eos=True)
        figures = measure_case(engine, params, num_requests, rng)
        print(ROW.format(name, num_requests, sampling, speculation, *figures), flush=True)


def main() -> None:
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: toy models, whose times mean nothing")
    columns = "Models", "Requests", "Sampling", "Speculation", "Wall ms", "GPU ms", "Tokens a step", "Tokens/s"
    print(ROW.format(*columns), ROW.format(*["---"] * len(columns)), sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        large, small = write_checkpoint(Path(folder, "8b"), LARGE), write_checkpoint(Path(folder, "1b"), SMALL)
        for name, target, draft in (("8B, 1B draft", large, small), ("1B, lookup only", small, None)):
            measure_engine(name, target, draft)
            gc.collect()
            torch.cuda.empty_cache()  # the next engine sizes its cache by the free memory


if __name__ == "__main__":
    main()
