"""The whole engine through the CUDA back end's code."""

import contextlib
import inspect
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime.jit import mangle_type

from outrider import StartupError
from outrider.builder import build_draft_server
from outrider.config import EngineConfig
from outrider.kernels.cuda import self_check
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.cuda.kernels import TritonKernels
from outrider.kernels.cuda.step import check, jit
from outrider.kernels.cuda.step.kernels import TritonStepKernels
from outrider.kernels.reference.backend import TorchBackend
from outrider.kernels.reference.kernels import TorchKernels
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import WHOLE
from outrider.outputs import join_outputs
from outrider.runner import loader
from outrider.runner.memory import GIB, count_request_bytes
from outrider.speculative import profiler
from outrider.speculative.goodput.cost_model import KNOTS
from outrider.speculative.remote.client import RemoteDrafter
from tests import tiny
from tests.engine.rig import DirectChannel, assert_idle, params, record_drafts, reply, run_to_end
from tests.gpu.rig import DEVICE, create_engine_on
from tests.heads import write_own_head

PROMPT = list(b"Once")


@pytest.fixture(autouse=True, scope="module")
def poisoned_memory():
    """`torch.empty` then holds NaNs and huge integers. A CPU's fresh memory is mostly zeros, which hide a bad read."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(before or DEVICE.type == "cpu")
    yield
    torch.use_deterministic_algorithms(before)


def create_engines(target, draft, **options):
    """Triton's, and torch's on the CPU."""
    ours, theirs = (create_engine_on(kernels, target, draft, **options) for kernels in ("triton", "torch"))
    assert (ours.info.backend, ours.info.fallback_reason) == ("triton", None)
    return ours, theirs


@pytest.fixture(scope="module")
def engines(target, noisy_draft):
    return create_engines(target, noisy_draft)


def test_a_mixed_batch_has_torchs_text_logprobs_and_traces(engines):
    requests = [
        params(max_tokens=7, speculation={"tree": [2, 1]}),
        params(max_tokens=7, speculation=2, temperature=0.9, seed=4, top_p=0.9, frequency_penalty=1),
        params(max_tokens=4, speculation={"verifier": "rejection", "length": 1}, temperature=1, seed=1),
        params(max_tokens=3),
    ]
    replies = []
    for engine in engines:
        ids = [engine.add_request(PROMPT[index % 2 :], each, trace=True) for index, each in enumerate(requests)]
        outputs = run_to_end(engine)
        replies.append([join_outputs(outputs[request_id]) for request_id in ids])
        assert_idle(engine)
    for ours, theirs in zip(*replies, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, "length")
        np.testing.assert_allclose(*([entry.logprob for entry in one.logprobs] for one in (ours, theirs)), atol=1e-3)
        np.testing.assert_array_equal(ours.trace.top_ids, theirs.trace.top_ids)
    assert sum(output.speculation.accepted for output in replies[0]) > 3


def test_heads_and_skipped_layers_draft_as_they_do_on_torch(tmp_path, target):
    heads = [write_own_head(tmp_path / name, name, target) for name in ("eagle", "medusa")]
    engines = create_engines(target, [*heads, "self"], overlap=False)  # so that the host has the tokens of each tree
    for name in ("eagle", "medusa", "self"):
        seen = [record_drafts(engine, name) for engine in engines]
        for engine in engines:
            reply(engine, PROMPT, max_tokens=4, speculation={"drafter": name, "tree": [2, 1]})
        ours, theirs = ([(tokens, tree.tokens) for tokens, tree in drafted] for drafted in seen)
        assert ours == theirs != []


def test_a_swap_keeps_the_graphs_and_changes_the_weights(engines, wrong_draft, target):
    engine = engines[0]
    engine.swap_draft(engine.load_draft(target, "v1"))  # the first version has graphs of its own, beside the base's
    runners = engine._speculator._drafters["model"].runners
    forward = runners[""]._forward
    for folder, accepted in ((wrong_draft, 0), (target, 2)):
        graphs = forward.graphs
        engine.swap_draft(engine.load_draft(folder, folder.name))
        assert reply(engine, PROMPT, max_tokens=4, speculation=2).speculation.accepted == accepted
        assert runners[""]._forward is forward
        assert graphs in (None, forward.graphs)


@contextlib.contextmanager
def watching(engine):
    """Yields the marks that are waited for and the arrays that are downloaded. Any other wait is an error."""
    queue, seen = engine._kernels.queue, SimpleNamespace(waits=[], downloads=[])
    wait, download = queue.wait, queue.download

    def watch(call, argument):
        with forbidding_waits(False):
            return call(argument)

    with pytest.MonkeyPatch.context() as patch, forbidding_waits(True):
        patch.setattr(queue, "wait", lambda mark: seen.waits.append(mark) or watch(wait, mark))
        patch.setattr(queue, "download", lambda arrays: seen.downloads.extend(arrays) or download(arrays))
        patch.setattr(TritonBackend, "to_host", None)
        yield seen


@contextlib.contextmanager
def forbidding_waits(forbids):
    """A GPU reports each wait. On a CPU, the calls that would wait on a GPU stand for them."""
    if DEVICE.type == "cuda":
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error" if forbids else "default")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    else:
        with mock.patch.multiple(torch.Tensor, cpu=None, item=None, tolist=None, nonzero=None, __bool__=None):
            yield


@contextlib.contextmanager
def noting_variants(runs=True):
    """Yields what the step's launches would be compiled for."""
    variants = set()

    def note(kernel, run, *values, **options):
        is_constant = [each.annotation is not each.empty for each in inspect.signature(kernel.fn).parameters.values()]
        arguments = zip(values, is_constant, strict=True)
        variants.add((kernel, *(each if constant else mangle_type(each) for each, constant in arguments)))
        return runs and run(*values, **options)

    with pytest.MonkeyPatch.context() as patch:
        for kernel in jit._KERNELS:
            patch.setattr(kernel, "run", partial(note, kernel, kernel.run))
        yield variants


@pytest.fixture(scope="module")
def eagle_engines(tmp_path_factory, target):
    return create_engines(target, write_own_head(tmp_path_factory.mktemp("heads") / "eagle", "eagle", target))


@pytest.mark.parametrize("drafter", ["model", "eagle"])
def test_a_step_waits_for_the_device_once_and_compiles_nothing(drafter, request):
    """Greedy and sampled requests, under `auto` and with a fixed tree, share the steps."""
    engine, on_torch = request.getfixturevalue("engines" if drafter == "model" else "eagle_engines")
    sampled = {"temperature": 1, "seed": 1, "top_k": 5, "repetition_penalty": 1.1}
    requests = [
        params(max_tokens=6, logprobs=None, speculation={"drafter": drafter, **shape}, **options)
        for shape in ({}, {"tree": [2, 1]})
        for options in ({}, sampled)
    ]
    ids, outputs, waits = [engine.add_request(PROMPT, each) for each in requests], [], []
    with watching(engine) as seen, noting_variants() as served:
        while engine.has_work:
            outputs += engine.step()
            waits.append(len(seen.waits))
    assert waits == list(range(len(waits)))  # the first step has none before it to wait for
    assert not any(array.shape[-1] == engine.info.vocab_size for array in seen.downloads)
    for request_id, expected in zip(ids, on_torch.generate([PROMPT] * 4, requests), strict=True):
        ours = join_outputs([output for output in outputs if output.request_id == request_id])
        assert ours.token_ids == expected.token_ids and ours.speculation.drafted > 0

    with noting_variants(runs=False) as compiled:
        check.run_step(engine._kernels, torch.zeros(8, engine.info.vocab_size, device=DEVICE), 2, 8)
    assert served <= compiled


@pytest.mark.parametrize(
    ("options", "most_rows"),
    [
        ({"grammar": "start: /[a-f]+/", "ignore_eos": False, "speculation": 1}, 0),
        ({"speculation": {"verifier": "rejection", "length": 1}}, 2),
    ],
)
def test_a_request_that_needs_the_host_fetches_no_others_logits(engines, options, most_rows):
    if "grammar" in options:
        pytest.importorskip("llguidance")
    requests = [params(max_tokens=3, speculation=2), params(max_tokens=3, temperature=1, seed=2, **options)]
    with watching(engines[0]) as seen:
        ours = engines[0].generate([PROMPT] * 2, requests)
    fetched = [len(array) for array in seen.downloads if array.shape[1:] == (engines[0].info.vocab_size,)]
    assert max(fetched, default=0) == most_rows
    assert [each.token_ids for each in ours] == [each.token_ids for each in engines[1].generate([PROMPT] * 2, requests)]


@pytest.mark.full
def test_allowed_tokens_and_bad_words_hold_at_each_node_up_to_a_dead_end(engines):
    words = ["aa", "ac", "ba", "bb", "ca", "cb", "cc"]
    options = {"allowed_token_ids": list(b"abc"), "logit_bias": {ord("a"): 100}, "speculation": {"tree": [2, 1]}}
    requests = [params(bad_words=words, **options), params(bad_words=words, stop="bc", **options)]
    requests.append(params(bad_words=["aa", "aba"], max_tokens=4, temperature=1, seed=3, **options))
    ours, theirs = ([(each.text, each.error) for each in engine.generate([PROMPT] * 3, requests)] for engine in engines)
    assert ours == theirs
    assert ours[:2] == [("abc", "no token is left to generate under allowed_token_ids and bad_words"), ("a", None)]


def test_a_split_draft_drafts_and_predrafts(target, engines, monkeypatch):
    """The draft is the target itself, so its first choices are right. The clock stands still."""
    monkeypatch.setenv("OUTRIDER_KERNELS", "triton")
    monkeypatch.setattr(profiler, "measure_curve", lambda *_: [0.003 * max(8, size) for size in KNOTS])
    options, remote = {"device": DEVICE.type, "dtype": "float32", "kv_cache_gb": 0.01}, RemoteDrafter(1.0, lambda: 0.0)
    engine = create_engine_on("triton", target, target, remote=remote)
    sizes = engine.info.vocab_size, engine.info.max_model_len
    server = build_draft_server(target, "F32", *sizes, EngineConfig(threads=1, **options))
    server._clock = lambda: 0.0
    remote.bind(DirectChannel(server), server.handshake("draft")._replace(processors=("another",)))

    requests = [
        params(max_tokens=8, speculation={"drafter": "ahead"}),
        params(max_tokens=6, speculation={"drafter": "model", "tree": [2, 1]}, temperature=1, seed=1, top_k=5),
    ]
    with noting_variants() as served:
        replies = engine.generate([PROMPT] * 2, requests)
    plain = engines[1].generate([PROMPT] * 2, [replace(each, speculation=0) for each in requests])
    assert [each.token_ids for each in replies] == [each.token_ids for each in plain]
    assert all(each.speculation.accepted >= 2 for each in replies)
    stats = server.stats()
    assert (remote.stats()["lost_connections"], stats["requests"]) == (0, 0)
    assert stats["free_blocks"] == stats["total_blocks"] and not server._kernels._rows.state.any()

    with noting_variants(runs=False) as compiled:
        for kernels in (engine._kernels, server._kernels):
            check.run_step(kernels, torch.zeros(8, engine.info.vocab_size, device=DEVICE), 2, 8)
    assert served <= compiled


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_kernels_pass_the_check_at_start_up(target, deterministic):
    TritonBackend(DEVICE, torch.float32, 1, deterministic).check([Checkpoint(target).config])


@pytest.mark.parametrize("fault", ["differ from torch", "cannot run"])
def test_kernels_that_fail_the_check_are_refused_unless_torch_is_asked_for(target, fault, monkeypatch):
    def broken(self, gate_and_up, activation):
        if fault == "cannot run":
            raise RuntimeError("no kernel image")
        return gate_and_up.chunk(2, 1)[1]

    monkeypatch.setenv("OUTRIDER_KERNELS", "triton")
    monkeypatch.setattr(TritonKernels, "gated", broken)
    monkeypatch.setattr(self_check, "_CONTEXT", 4)
    configs, options = [Checkpoint(target).config], EngineConfig(device=DEVICE.type, dtype="float32", threads=1)
    with pytest.raises(StartupError, match=f"{fault}.*OUTRIDER_KERNELS=torch"):
        choose_backend(options, torch.float32).check(configs)
    monkeypatch.setenv("OUTRIDER_KERNELS", "torch")
    backend = choose_backend(options, torch.float32)
    backend.check(configs)
    assert backend.name == "torch"


def test_a_models_small_multipliers_do_not_hide_a_fault_from_the_check(tmp_path):
    class WithoutRope(TorchKernels):
        def attention(self, batch, qkv, layer, cache):
            return super().attention(batch, qkv, layer._replace(rope_table=None), cache)

    class Broken(TorchBackend):
        def create_kernels(self):
            return WithoutRope(WHOLE)

    config = Checkpoint(
        tiny.write_checkpoint(tmp_path, "granite", **tiny.GRANITE | {"attention_multiplier": 1 / 64})
    ).config
    assert self_check.find_fault(TorchBackend(DEVICE, torch.bfloat16, 1), config) is None
    assert "differ from torch" in self_check.find_fault(Broken(DEVICE, torch.bfloat16, 1), config)


@pytest.mark.parametrize(("cuda", "advice"), [("13.0", "driver 580"), ("12.8", "driver 525"), (None, "without CUDA")])
def test_a_missing_gpu_is_refused_with_the_driver_that_it_needs(cuda, advice, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(StartupError, match=advice):
        choose_backend(EngineConfig(device="cuda"), torch.bfloat16)


def test_the_pass_that_sizes_the_cache_runs(engines, monkeypatch):
    monkeypatch.setattr(loader, "_MOST_TOKENS", 8)
    monkeypatch.setattr(loader, "_MOST_LOGITS", 4)
    assert [len(rows) for rows in engines[0]._runner.execute(loader.largest_pass(4))] == [4, 0]


@pytest.mark.parametrize(("vocab_size", "max_length"), [(263, 2), (128256, 131072), (262144, 8191)])
def test_the_reservation_covers_the_requests_rows_and_tables(vocab_size, max_length):
    kernels = TritonStepKernels(DEVICE, 2, max_length, vocab_size)
    arrays = kernels._rows.state, *kernels.create_tables(), *kernels.create_tables()
    assert 0 <= count_request_bytes(2, vocab_size, 2, max_length) - sum(each.nbytes for each in arrays) < 1024


def test_the_cache_leaves_room_for_the_requests_at_the_context_that_it_holds(target):
    figures = {"free_memory": lambda: GIB, "measure_memory": lambda work: 0}
    cpu = TorchBackend(torch.device("cpu"), torch.float32, 1)
    gpu = mock.Mock(wraps=cpu, device=torch.device("cuda"), dtype=cpu.dtype, **figures)
    arguments = {loader.TARGET: Checkpoint(target)}, gpu, EngineConfig(kv_cache_gb=1e-4)
    length = loader.load_models(*arguments, loader.Reservation()).size.max_model_len
    assert length < Checkpoint(target).config.max_positions
    loader.load_models(*arguments, loader.Reservation(request_bytes=lambda tokens: tokens * GIB // (length + 1)))
    with pytest.raises(StartupError, match=r"working space 1\.0"):
        loader.load_models(*arguments, loader.Reservation(request_bytes=lambda tokens: tokens * GIB // length))
