"""Distils a draft model and an EAGLE head on a GPU, and swaps each in under load. It is part of `make gpu-check`.

It fails if a reply differs from plain decoding's, if acceptance on held-out prompts does not rise, or if a drafter
fails. Without a GPU it runs toys on the CPU, which shows only that this script works.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from dummy_models import LLAMA_1B, LOGIT_SPREAD, draw_weight, list_shapes, llama_config, write_checkpoint
from safetensors.torch import save_file
from transformers import LlamaConfig
from transformers.utils.logging import disable_progress_bar

from outrider import Engine, SamplingParams
from outrider.model_files.layout import SINGLE_FILE
from outrider.models.checkpoint import Checkpoint
from outrider.models.config_reader import read_config
from outrider.models.decoder import OUTPUT_LAYER
from outrider.outputs import Output, join_outputs
from outrider.speculative.heads.loading import open_head
from outrider.speculative.registry import DRAFTERS
from outrider.trace import Trace
from outrider_learning.config import Training
from outrider_learning.log.record import Record, digest_prompt
from outrider_learning.training.distill import Student
from outrider_learning.training.head_student import HeadStudent

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TARGET = LLAMA_1B if ON_GPU else llama_config(256, 64, 64, 2, 4, 2)
DRAFT = llama_config(128256, 2048, 8192, 4, 32, 8) if ON_GPU else llama_config(256, 64, 64, 1, 4, 2)
NUM_TRACED, NUM_HELD_OUT, PROMPT_TOKENS, REPLY_TOKENS = (512, 32, 16, 64) if ON_GPU else (128, 8, 4, 32)
USED_TOKENS = 64  # the target says no others, so that a few requests teach a draft something about the next
DRAFT_LENGTH = 3
SWAP_STEP = 4  # of decoding; even if every draft token is accepted, no reply has ended by then
LEAST_GAIN = 0.1  # in acceptance; well above what luck could add
LEARNING_RATE = Training.learning_rate * LLAMA_1B.hidden_size / DRAFT.hidden_size  # a narrow toy needs a higher one
# Not every CPU has kernels that give the same bits in any batch. In float32, rounding stays far below the tolerance.
OPTIONS, TOLERANCE = ({"deterministic": True}, 0.0) if ON_GPU else ({"dtype": "float32", "threads": 1}, 1e-3)

Prompts = Sequence[Sequence[int]]


def write_model(folder: Path, config: LlamaConfig, *, is_target: bool) -> Path:
    """Unlike the other dummy models it has real files, which training reads, and the draft knows nothing."""
    model = read_config(write_checkpoint(folder, config))
    weights = {
        key: draw_weight(model, DEVICE, config.hidden_size, key, *shape).to("cpu", torch.bfloat16)
        for key, shape in list_shapes(config).items()
    }
    if is_target:
        weights[OUTPUT_LAYER][USED_TOKENS:] = 0
    else:
        weights[OUTPUT_LAYER] = weights[OUTPUT_LAYER].flip(0) / LOGIT_SPREAD
    save_file(weights, folder / SINGLE_FILE)
    return folder


def serve(
    engine: Engine,
    prompts: Prompts,
    drafter: str | None,
    *,
    trace: bool = False,
    before_step: Callable[[int], None] = lambda number: None,
) -> tuple[list[Output], list[float]]:
    """Returns the replies, half of them sampled, and the seconds of each step after the last prefill."""
    speculation = {"drafter": drafter, "length": DRAFT_LENGTH} if drafter else "off"
    options = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "logprobs": 0, "speculation": speculation}
    outputs: dict[str, list[Output]] = {}
    for seed, prompt in enumerate(prompts):
        params = SamplingParams(temperature=seed % 2, seed=seed, **options)
        outputs[engine.add_request(prompt, params, trace=trace, features=trace)] = []
    seconds: list[float] = []
    while engine.has_work:
        is_decoding, started = all(outputs.values()), time.perf_counter()
        if is_decoding:
            before_step(len(seconds))
        for output in engine.step():
            if output.error:
                raise SystemExit(f"a request failed: {output.error}")
            outputs[output.request_id].append(output)
        if is_decoding:
            seconds.append(time.perf_counter() - started)
    stats = engine.stats()
    if failed := [name for name, reasons in stats["controller"]["fallbacks"].items() if reasons.get("failed")]:
        raise SystemExit(stats["error"] or f"the {failed[0]} drafter failed")
    return [join_outputs(parts) for parts in outputs.values()], seconds


def require_same(replies: Sequence[Output], plain: Sequence[Output], when: str) -> None:
    """A dummy model's tokens hardly depend on the context, so only the logprobs would show a damaged KV cache."""
    for reply, expected in zip(replies, plain, strict=True):
        if reply.token_ids != expected.token_ids:
            raise SystemExit(f"{when}, a reply's tokens differ from plain decoding's")
        gaps = [abs(one.logprob - other.logprob) for one, other in zip(reply.logprobs, expected.logprobs, strict=True)]
        if not np.max(gaps) <= TOLERANCE:
            raise SystemExit(f"{when}, a reply's logprobs differ from plain decoding's by {np.max(gaps):g}")


def measure_acceptance(replies: Sequence[Output]) -> float:
    """The share of draft tokens that were accepted. A head drafts none until it has weights."""
    reports = [reply.speculation for reply in replies]
    return sum(report.accepted for report in reports) / max(1, sum(report.drafted for report in reports))


def distil_model(draft: Path, traces: Sequence[Trace]) -> Student:
    student = Student(Checkpoint(draft), torch.device(DEVICE))
    student.train(traces, Training.loss, LEARNING_RATE, lambda fraction: None)
    return student


def distil_head(target: Path, traces: Sequence[Trace]) -> HeadStudent:
    checkpoint = Checkpoint(target)
    untrained = open_head("eagle", None, checkpoint, DRAFTERS["eagle"].design_head)
    student = HeadStudent(untrained, checkpoint, torch.device(DEVICE))
    records = [Record(str(index), 0.0, "", "", digest_prompt(trace), trace) for index, trace in enumerate(traces)]
    student.train(records, lambda some: (each.trace for each in some), Training.loss, LEARNING_RATE, lambda _: None)
    return student


def swap_under_load(engine: Engine, drafter: str, folder: Path, prompts: Prompts, plain: list[Output]) -> list[float]:
    """Serves the prompts again and again while a thread loads the weights, as a server does. Returns step times."""
    seconds, is_swapped = [], False

    def swap_if_loaded(step: int) -> None:
        nonlocal is_swapped
        if step == SWAP_STEP and loading.done():
            engine.swap_draft(loading.result())
            is_swapped = True

    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(engine.load_draft, folder, "v1", lineage=drafter)
        while not is_swapped:
            replies, steps = serve(engine, prompts, drafter, before_step=swap_if_loaded)
            require_same(replies, plain, f"around the swap of the {drafter} drafter")
            if len(steps) <= SWAP_STEP:
                raise SystemExit("the replies ended before the step of the swap")
            seconds += steps
    return seconds


def check_drafter(
    engine: Engine, drafter: str, distil: Callable[[], Student | HeadStudent], prompts: Prompts, plain: list[Output]
) -> None:
    replies, _ = serve(engine, prompts, drafter)
    require_same(replies, plain, f"before the swap of the {drafter} drafter")
    before = measure_acceptance(replies)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        distil().save(Path(folder))
        training_seconds = time.perf_counter() - started
        swap_seconds = swap_under_load(engine, drafter, Path(folder), prompts, plain)
    replies, seconds = serve(engine, prompts, drafter)
    require_same(replies, plain, f"after the swap of the {drafter} drafter")
    after = measure_acceptance(replies)
    print(f"{drafter}: acceptance {before:.0%} before and {after:.0%} after, with the same replies")
    print(f"  Training on {NUM_TRACED} requests took {training_seconds:.1f} s, with loading and saving")
    print(f"  The longest step around the swap took {1000 * max(swap_seconds):.1f} ms", end="; ")
    print(f"the median afterwards is {1000 * statistics.median(seconds):.1f} ms")
    if after < before + LEAST_GAIN:
        raise SystemExit(f"the {drafter} drafter's acceptance rose by less than {100 * LEAST_GAIN:.0f} points")


def main() -> None:
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: toy models, whose times mean nothing")
    disable_progress_bar()
    random.seed(0)
    torch.manual_seed(0)
    prompts = np.random.default_rng(0).integers(USED_TOKENS, size=(NUM_TRACED + NUM_HELD_OUT, PROMPT_TOKENS)).tolist()
    traced, held_out = prompts[:NUM_TRACED], prompts[NUM_TRACED:]
    with tempfile.TemporaryDirectory() as folder:
        target = write_model(Path(folder, "target"), TARGET, is_target=True)
        draft = write_model(Path(folder, "draft"), DRAFT, is_target=False)
        cache_gb = 4 if ON_GPU else 0.01  # the rest of the memory is for training
        engine = Engine(target, [draft, "eagle"], device=DEVICE, kv_cache_gb=cache_gb, max_model_len=256, **OPTIONS)
        plain, _ = serve(engine, held_out, None)
        traces = [reply.trace for reply in serve(engine, traced, "model", trace=True)[0]]
        check_drafter(engine, "model", lambda: distil_model(draft, traces), held_out, plain)
        check_drafter(engine, "eagle", lambda: distil_head(target, traces), held_out, plain)


if __name__ == "__main__":
    main()
