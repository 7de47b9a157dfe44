"""Helpers that the engine's tests share."""

from collections import deque
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider import Engine, SamplingParams
from outrider.core.batch import SequenceInput, find_slots
from outrider.kernels.backend import Backend
from outrider.kernels.cpu.backend import NativeBackend
from outrider.kernels.cpu.builds import INSTRUCTION_SETS
from outrider.kernels.cpu.library import load_library
from outrider.kernels.reference.backend import TorchBackend
from outrider.models.checkpoint import Checkpoint
from outrider.models.weight_format import WeightFormat
from outrider.runner.model_runner import LocalModelRunner
from outrider.speculative.goodput.cost_model import KNOTS, CostModel
from outrider.speculative.remote.codec import decode, encode
from outrider.step.trees import FloatField, IntField
from outrider.tree import TokenTree
from tests.engine.queued_kernels import QueuedKernels

NATIVE = [name for name in INSTRUCTION_SETS if (library := load_library(name)) and library.is_supported]
native_backends = pytest.mark.parametrize("backend", NATIVE)
PROMPT = list(b"Once upon a time, in a land far away")


def create_backend(name, dtype=torch.float32):
    if name == "torch":
        return TorchBackend(torch.device("cpu"), dtype, 1)
    return NativeBackend(torch.device("cpu"), torch.bfloat16, 2, load_library(name))


def create_runner(folder, backend, dtype=torch.float32, num_blocks=80):
    """A native back end's name may end in " int8"."""
    checkpoint, (name, *quantization) = Checkpoint(folder), backend.split()
    return LocalModelRunner(
        checkpoint,
        create_backend(name, dtype),
        num_blocks,
        checkpoint.config.max_positions,
        quantization=WeightFormat(*quantization) if quantization else None,
    )


# The mean KL divergence from the same weights in transformers, in nats. The native kernels round activations.
MAX_DIVERGENCE = {"torch": 1e-6, **dict.fromkeys(NATIVE, 1e-3)}


def measure_divergence(model, backend, folder_in_floats):
    logits = create_runner(model, backend).execute([SequenceInput(PROMPT, 0, range(8), len(PROMPT))])[0]
    found = torch.tensor(logits).double().log_softmax(1)
    expected = torch.tensor(oracle_logits(folder_in_floats, PROMPT)).double().log_softmax(1)
    return (expected.exp() * (expected - found)).sum(1).mean()


def keep_path(runner, blocks, tree_start, path):
    """Moves these nodes of a tree to the slots that a chain's would have."""
    moves = np.array([path, range(len(path))]) + tree_start
    runner.copy_slots(*(runner._backend.upload(slots[None]) for slots in find_slots(np.array([blocks]), 0, moves)))


class SteadyCost(CostModel):
    """A large model's costs, whatever the clock says, so that `auto` speculates, and does the same in every run."""

    def __init__(self, *_, has_call_overhead):
        super().__init__([max(16, rows) * (2e-4 if has_call_overhead else 5e-3) for rows in KNOTS], 1e-9, 1e-9)

    def observe(self, passes, seconds):
        pass


def create_engine(target, draft=None, *, queued=False, **options):
    """On torch, only fp32 is precise enough for replies to be equal; the native kernels are exact in bf16.

    If `queued`, the engine plans and overlaps its steps as it does on a GPU.
    """
    threads = 1 if "dtype" in options else None  # at this size, torch's threads only wait for each other
    with ExitStack() as stack:
        stack.enter_context(mock.patch("outrider.speculative.profiler.initial_cost", SteadyCost))
        if queued:
            stack.enter_context(
                mock.patch.object(Backend, "create_step_kernels", lambda _, *sizes: QueuedKernels(*sizes))
            )
            stack.enter_context(mock.patch.object(Backend, "padded_sizes", QueuedKernels.padded_sizes))
        engine = Engine(target, draft, **{"device": "cpu", "draft_precision": "exact", "threads": threads} | options)
    if engine.info.backend == "torch" and "dtype" not in options:
        return create_engine(target, draft, queued=queued, dtype="float32", **options)
    # Nor may the host's real time count.
    controller = engine._speculator._controller
    controller.learn_host_time = lambda *_: None
    record = SimpleNamespace(observe=lambda *_: None, is_worth_asking=lambda *_: True)
    controller.records = dict.fromkeys(controller.records, record)
    return engine


shared_engine = cache(create_engine)


class DirectChannel:
    """A draft replica that answers each call at once."""

    def __init__(self, server):
        self.server, self._answers = server, deque()

    def send(self, message, timeout):
        self._answers += map(encode, self.server.answer(self, decode(message), 0.0, lambda: False))

    def receive(self, timeout):
        return self._answers.popleft() if self._answers else None

    def close(self):
        self.server.forget(self)


@cache
def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def oracle_logits(folder, tokens):
    with torch.no_grad():
        return oracle(folder)(torch.tensor([tokens])).logits[0].numpy()


def params(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 24, "ignore_eos": True, "logprobs": 2} | options)


def reply(engine, prompt=PROMPT, **options):
    return engine.generate([prompt], params(**options))[0]


def record_drafts(engine, name):
    """A list that gains a request's tokens and a drafter's tree for them, each time that it makes one."""
    drafter, seen = engine._speculator._drafters[name], []
    submit = drafter.submit

    def recording(jobs, context):
        submit(jobs, context)
        output, kernels = drafter.collect(), engine._kernels
        trees = {job.index: output.trees[job.request_id] for job in jobs if job.request_id in output.trees}
        for batch in output.batches:
            indices, ints, floats = kernels.download(batch.indices, batch.ints, batch.floats)
            kernels.wait(kernels.mark())
            for row, index in enumerate(indices):
                fields = ints[IntField.TOKEN], ints[IntField.PARENT], floats[FloatField.CONFIDENCE]
                trees[index] = TokenTree(*(field[row, ints[IntField.KIND, row] > 0].tolist() for field in fields))
        seen.extend((list(job.tokens), trees[job.index]) for job in jobs if trees.get(job.index))

    drafter.submit = recording
    return seen


def run_to_end(engine):
    outputs = {}
    while engine.has_work:
        for output in engine.step():
            outputs.setdefault(output.request_id, []).append(output)
    return outputs


def assert_same_reply(engine, actual, expected):
    assert actual.finish_reason != "error"
    assert (actual.text, actual.token_ids) == (expected.text, expected.token_ids)
    assert (actual.finish_reason, actual.stop_reason) == (expected.finish_reason, expected.stop_reason)
    assert actual.usage.completion_tokens == expected.usage.completion_tokens == len(actual.token_ids)
    assert actual.speculation.steps + actual.speculation.accepted == actual.usage.completion_tokens
    if engine.info.backend == "torch":
        logprobs = [
            [entry.logprob for entry in (*output.prompt_logprobs, *output.logprobs)] for output in (actual, expected)
        ]
        np.testing.assert_allclose(*logprobs, atol=1e-4)
    else:
        assert (actual.logprobs, actual.prompt_logprobs) == (expected.logprobs, expected.prompt_logprobs)


def assert_idle(engine):
    stats = engine.stats()
    assert (stats["running"], stats["waiting"]) == (0, 0)
    for pool in (stats, *stats["drafters"].values()):
        assert pool.get("free_blocks") == pool.get("total_blocks")
