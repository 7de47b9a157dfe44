"""The engine against the memory's speed, by context: `python benchmarks/limits.py [TARGET [CONTEXT...]]`."""

import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from outrider import Engine, SamplingParams
from outrider.config import EngineConfig
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.runner.footprint import count_weight_bytes
from outrider_cluster.config.settings import DEFAULT_TARGET
from outrider_services.tools.terminal import print_table

STEPS, ROUNDS = 8, 12
CONTEXTS = (250, 1000, 2000, 4000)


def begin(engine: Engine, context: int) -> tuple[str, float]:
    """Returns a request that has its first token, and the seconds that this took."""
    params = SamplingParams(temperature=0, ignore_eos=True, speculation="off", store=False)
    started = time.perf_counter()
    request_id = engine.add_request(random.choices(range(1000, 20000), k=context), params)
    while not engine.step():
        pass
    return request_id, time.perf_counter() - started


def time_steps(engine: Engine) -> float:
    started = time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    return (time.perf_counter() - started) / STEPS


def main(target: str = DEFAULT_TARGET, *contexts: str) -> None:
    checkpoint, before = Checkpoint(target), psutil.Process().memory_info().rss
    engine, rows = Engine(target, kv_cache_gb=2, device="cpu"), []
    resident, peak = psutil.Process().memory_info().rss, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"The engine takes {(resident - before) / 1e6:,.0f} MB, and took {(peak - before) / 1e6:,.0f} at its peak.")
    assert checkpoint.shares_embedding, "a pass would not read all of the weights"
    weight_bytes = count_weight_bytes(checkpoint, choose_backend(EngineConfig(device="cpu"), checkpoint.dtype))
    token_bytes = engine.info.kv_cache_bytes / engine.info.kv_cache_tokens
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/read"
        subprocess.run(
            ["cc", "-O2", "-march=native", "-pthread", "-o", program, Path(__file__).with_name("read.c")], check=True
        )
        with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as reader:
            assert reader.stdin and reader.stdout
            for context in map(int, contexts or CONTEXTS):
                resident = psutil.Process().memory_info().rss
                request_id, first_token = begin(engine, context)
                steps, speeds, plain = [], [], []
                for index in range(ROUNDS):
                    reader.stdin.write("\n")
                    plain.append(float(reader.stdout.readline()))
                    steps.append(time_steps(engine))
                    speeds.append((weight_bytes + token_bytes * (context + index * STEPS)) / steps[-1] / 1e9)
                grown = psutil.Process().memory_info().rss - resident
                engine.abort(request_id)
                ratio = statistics.median(ours / theirs for ours, theirs in zip(speeds, plain, strict=True))
                rows.append(
                    [
                        context,
                        f"{1000 * first_token / context:.2f}",
                        f"{1000 * statistics.median(steps):.1f}",
                        f"{statistics.median(speeds):.1f}",
                        f"{statistics.median(plain):.1f}",
                        f"{ratio:.2f}",
                        f"{grown / 1e6:.0f}",
                        f"{token_bytes * (context + ROUNDS * STEPS) / 1e6:.0f}",
                    ]
                )
    headers = [
        "Context",
        "Prompt, ms a token",
        "Step, ms",
        "GB/s",
        "Plain read, GB/s",
        "Ratio",
        "Grew, MB",
        "Cache, MB",
    ]
    print_table(headers, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
