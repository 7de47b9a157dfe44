"""Times `Engine.step` on a GPU, with dummy weights of Llama 8B's and 1B's shapes. It is part of `make gpu-check`.

A step returns while its own pass is still queued. So a run of steps is timed with one pass in flight at both ends, and
nothing here waits for the GPU in between. Wall time is taken over some steps, and the GPU's busy time over the next
ones, because the profiler slows the host.
Without a GPU it runs toys on the CPU, which shows only that this script works.
"""

import gc
import itertools
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from bandwidth import count_bytes_read, measure_bandwidth
from dummy_models import LLAMA_1B, LLAMA_8B, drawing_weights, llama_config, write_checkpoint
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from outrider import Engine, SamplingParams

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LARGE = LLAMA_8B if ON_GPU else llama_config(512, 128, 64, 2, 4, 2)
SMALL = LLAMA_1B if ON_GPU else llama_config(512, 64, 64, 1, 4, 2)
PROMPT_TOKENS, WARM_STEPS, TIMED_STEPS, PROFILED_STEPS = (512, 30, 60, 30) if ON_GPU else (8, 2, 2, 1)
LOADS, SPECULATION = (1, 64), ("off", "auto")
SAMPLING = {"greedy": SamplingParams(temperature=0), "top_p": SamplingParams(temperature=1, top_p=0.9)}
CASE_COLUMNS = "Models", "Requests", "Sampling", "Speculation"
COLUMNS = *CASE_COLUMNS, "Wall ms", "GPU ms", "Busy", "Busy, profiled", "Tokens a step", "Tokens/s"


class Case(NamedTuple):
    num_requests: int
    sampling: str
    speculation: str


class Figures(NamedTuple):
    """Each is the mean for one step."""

    seconds: float
    busy_seconds: float
    profiled_seconds: float
    num_tokens: float
    context_tokens: float  # of all requests together

    @property
    def busy_shares(self) -> tuple[str, str]:
        """The first divides times of different steps, so it can pass 100%. The profiler's cost lowers the second."""
        return f"{self.busy_seconds / self.seconds:.0%}", f"{self.busy_seconds / self.profiled_seconds:.0%}"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_steps(engine: Engine, count: int) -> int:
    """Returns how many tokens they emitted."""
    return sum(len(output.token_ids) for _ in range(count) for output in engine.step())


def profile_steps(engine: Engine) -> tuple[float, float]:
    """Returns, for each step, the seconds in which any kernel or copy runs, and those from the first to the last."""
    activity, device = (ProfilerActivity.CUDA, DeviceType.CUDA) if ON_GPU else (ProfilerActivity.CPU, DeviceType.CPU)
    # Waiting at both ends makes the trace hold these steps' passes whole, and no part of the one before.
    torch.get_device_module(DEVICE).synchronize()
    stand_in = nullcontext() if ON_GPU else record_function("steps")  # the profiler cannot see the CPU's kernels
    with profile(activities=[activity]) as trace, stand_in:
        run_steps(engine, PROFILED_STEPS)
        torch.get_device_module(DEVICE).synchronize()
    spans = sorted(
        (each.time_range.start, each.time_range.end) for each in trace.events() if each.device_type == device
    )
    if not spans:
        raise SystemExit("the profiler saw no kernel; on a GPU it needs CUPTI")
    starts, ends = np.array(spans).T / 1e6 / PROFILED_STEPS
    idle = (starts[1:] - np.maximum.accumulate(ends)[:-1]).clip(min=0).sum()
    whole = ends.max() - starts[0]
    return whole - idle, whole


def measure_case(engine: Engine, case: Case, rng: np.random.Generator) -> Figures:
    params = replace(SAMPLING[case.sampling], speculation=case.speculation, ignore_eos=True)
    prompts = rng.integers(LARGE.vocab_size, size=(case.num_requests, PROMPT_TOKENS)).tolist()
    ids = [engine.add_request(prompt, replace(params, seed=seed)) for seed, prompt in enumerate(prompts)]
    context_tokens, prefilling = case.num_requests * PROMPT_TOKENS, set(ids)
    while prefilling:  # only a request's first token shows that its prefill has run, and is not merely queued
        for output in engine.step():
            prefilling.discard(output.request_id)
            context_tokens += len(output.token_ids)
    context_tokens += run_steps(engine, WARM_STEPS)
    started = time.perf_counter()
    num_tokens = run_steps(engine, TIMED_STEPS)
    seconds = time.perf_counter() - started
    profiled = profile_steps(engine)
    stats = engine.stats()
    if stats["error"] or any(reasons.get("failed") for reasons in stats["controller"]["fallbacks"].values()):
        raise SystemExit(f"a drafter failed, so these would be the times of plain decoding: {stats['error']}")
    if stats["running"] != case.num_requests or stats["preemptions"]:
        raise SystemExit("a request ended or was preempted while it was timed")
    for request_id in ids:
        engine.abort(request_id)
    return Figures(seconds / TIMED_STEPS, *profiled, num_tokens / TIMED_STEPS, context_tokens + num_tokens / 2)


def measure_engine(name: str, target: Path, draft: Path | None, *, deterministic: bool = False) -> dict[Case, Figures]:
    gc.collect()
    torch.cuda.empty_cache()  # the engine sizes its cache by the free memory
    # On a CPU the flag either changes nothing or is refused.
    options = {"deterministic": deterministic and ON_GPU, "max_model_len": 4096, "learn": False, "owns_gpu": True}
    with drawing_weights(DEVICE, SMALL.hidden_size):
        engine = Engine(target, draft, device=DEVICE, **options)
    rng, results = np.random.default_rng(0), {}
    for case in map(Case._make, itertools.product(LOADS, ["greedy"] if deterministic else SAMPLING, SPECULATION)):
        figures = results[case] = measure_case(engine, case, rng)
        milliseconds = (f"{1000 * each:.2f}" for each in (figures.seconds, figures.busy_seconds))
        rates = f"{figures.num_tokens / case.num_requests:.2f}", f"{figures.num_tokens / figures.seconds:,.0f}"
        print_row(name, *case, *milliseconds, *figures.busy_shares, *rates)
    return results


def print_summary(default: dict[Case, Figures], deterministic: dict[Case, Figures], bandwidth: float) -> None:
    print(f"\nThe 8B shape, greedy. Memory bandwidth, measured with a large read: {bandwidth / 1e9:,.0f} GB/s")
    for case, exact in deterministic.items():
        figures = default[case]
        print(f"{case.num_requests} running, speculation {case.speculation}:")
        print("  The GPU is busy for {} of a step, and {} under the profiler (aim: 90%)".format(*figures.busy_shares))
        if case.speculation == "off":
            share = count_bytes_read(LARGE, figures.context_tokens) / figures.seconds / bandwidth
            print(f"  Plain decoding reaches {share:.0%} of the bandwidth (aim: 75%)")
        ratio = (exact.seconds / exact.num_tokens) / (figures.seconds / figures.num_tokens)
        print(f"  --deterministic multiplies a token's time by {ratio:.2f}")


def main() -> None:
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: toy models, whose times mean nothing")
    bandwidth = measure_bandwidth(torch.device(DEVICE))
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    with tempfile.TemporaryDirectory() as folder:
        large, small = write_checkpoint(Path(folder, "8b"), LARGE), write_checkpoint(Path(folder, "1b"), SMALL)
        default = measure_engine("8B, 1B draft", large, small)
        deterministic = measure_engine("8B, 1B draft, deterministic", large, small, deterministic=True)
        measure_engine("1B, lookup only", small, None)
    print_summary(default, deterministic, bandwidth)


if __name__ == "__main__":
    main()
