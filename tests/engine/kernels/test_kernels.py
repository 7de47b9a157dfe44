"""A token's logits depend on nothing but its own context: bit for bit on the native kernels."""

import os
import platform
import shutil
from contextlib import closing
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

from outrider import Engine, StartupError
from outrider.builder import build_engine_parts
from outrider.config import EngineConfig
from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.kernels import select
from outrider.kernels.cpu.builds import INSTRUCTION_SETS, name_architecture
from outrider.models.linear_weight import LinearWeight
from outrider.tree import ROOT, TokenTree
from tests import tiny
from tests.engine.emulation.builds import EMULATED, every_build, start_neon
from tests.engine.rig import NATIVE, assert_same_reply, create_backend, create_runner, keep_path, reply

all_backends = pytest.mark.parametrize("backend", ["torch", *every_build(), *every_build(" int8")])
all_builds = pytest.mark.parametrize("backend", every_build())


@cache
def write_model(root, window, is_narrow):
    # Wider than one chunk of the matrix product, with a head count that splits tokens across attention's tiles.
    sizes = {"hidden_size": 280, "intermediate_size": 530, "num_attention_heads": 10, "head_dim": 40}
    if is_narrow:  # an emulator is slow, and test_layouts.py has wide matrices
        sizes |= {"hidden_size": 40, "intermediate_size": 50, "head_dim": 12}
    folder = root / f"model-{window}-{is_narrow}"
    return tiny.write_checkpoint(folder, "mistral", sliding_window=window, initializer_range=0.07, **sizes)


@pytest.fixture(params=[None, 5, 21], ids="window={}".format)
def model(request, tmp_path_factory, backend):
    return write_model(tmp_path_factory.getbasetemp(), request.param, backend.split()[0] in EMULATED)


def assert_same(backend, actual, expected):
    if backend == "torch":
        np.testing.assert_allclose(actual, expected, atol=2e-4)
    else:
        np.testing.assert_array_equal(actual, expected)


def random_tokens(rng, count):
    return rng.integers(tiny.VOCAB_SIZE, size=count).tolist()


def random_tree(rng, size):
    parents = [int(rng.integers(max(ROOT, node - 3), node)) for node in range(size)]
    return TokenTree(random_tokens(rng, size), parents, [0.0] * size)


def prefill(runner, tokens, blocks=range(50, 80)):
    return runner.execute([SequenceInput(tokens, 0, list(blocks), len(tokens))])[0].copy()


@all_backends
@pytest.mark.matrix
def test_prefill_equals_chunks_and_decoding(model, backend):
    runner, rng = create_runner(model, backend), np.random.default_rng(0)
    tokens, blocks = random_tokens(rng, 330), rng.permutation(40).tolist()
    expected = prefill(runner, tokens)
    start = 0
    for size in [*range(1, 25), *[1] * 30]:
        [logits] = runner.execute([SequenceInput(tokens[start : start + size], start, blocks, size)])
        assert_same(backend, logits, expected[start : start + size])
        start += size
    assert start == len(tokens)


@all_backends
@pytest.mark.matrix
def test_other_batch_tokens_do_not_matter(model, backend):
    runner, rng = create_runner(model, backend), np.random.default_rng(1)
    prompts = [random_tokens(rng, size) for size in (1, 250, 17, 240, 40)]
    expected = [prefill(runner, prompt) for prompt in prompts]
    counts = (1, 3, 0, 240, 2)
    sequences = [SequenceInput(prompts[i], 0, list(range(16 * i, 16 * i + 16)), counts[i]) for i in range(5)]
    for logits, alone, count in zip(runner.execute(sequences), expected, counts, strict=True):
        assert_same(backend, logits, alone[len(alone) - count :])


@all_backends
@pytest.mark.parametrize("context_length", [1, 15, 16, 45])
@pytest.mark.matrix
def test_tree_nodes_equal_their_paths(model, backend, context_length):
    runner, rng = create_runner(model, backend), np.random.default_rng(context_length)
    context, tree, blocks = random_tokens(rng, context_length), random_tree(rng, 50), rng.permutation(9).tolist()
    expected = np.stack([prefill(runner, context + tree.tokens_to(node))[-1] for node in range(ROOT, len(tree))])

    [whole] = runner.execute([SequenceInput(context + tree.tokens, 0, blocks, 1 + len(tree), tree.parents)])
    assert_same(backend, whole, expected)

    # A draft adds to a tree that is already in the cache.
    [tail] = runner.execute([SequenceInput(tree.tokens[43:], context_length + 43, blocks, 7, tree.parents)])
    assert_same(backend, tail, expected[-7:])

    path = [len(tree) - 1]
    while tree.parents[path[0]] != ROOT:
        path.insert(0, tree.parents[path[0]])
    keep_path(runner, blocks, context_length, path)
    after = runner.execute([SequenceInput([9], context_length + len(path), blocks, 1)])[0].copy()
    assert_same(backend, after, prefill(runner, [*context, *tree.tokens_to(path[-1]), 9])[-1:])


@all_builds
def test_int8_stays_close_at_widths_that_fill_no_group_or_panel(model, backend):
    tokens = random_tokens(np.random.default_rng(2), 40)
    rounded, whole = (prefill(create_runner(model, name), tokens) for name in (f"{backend} int8", backend))
    assert 0 < np.linalg.norm(rounded - whole) / np.linalg.norm(whole) < 0.05


@pytest.mark.parametrize("backend", every_build(full=EMULATED))
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_speculation_changes_no_bit_of_a_quantised_target(target, noisy_draft, backend, precision, monkeypatch):
    monkeypatch.setenv("OUTRIDER_KERNELS", backend)
    engine = Engine(target, noisy_draft, device="cpu", quantize=precision, draft_precision=precision)
    plain, speculated = (reply(engine, speculation=speculation) for speculation in ("off", {"tree": [3, 2]}))
    assert_same_reply(engine, speculated, plain)
    assert speculated.speculation.accepted > 5
    assert plain.logprobs != reply(Engine(target, device="cpu")).logprobs


def test_draft_precision_is_checked_before_loading_and_only_where_a_draft_loads(target):
    config, on_progress = EngineConfig(device="cpu", dtype="float32", draft_precision="int4"), mock.Mock()
    with pytest.raises(StartupError, match="draft_precision int4 needs the native CPU kernels"):
        build_engine_parts(target, ["eagle"], config, on_progress)
    on_progress.assert_not_called()
    remote = mock.Mock()
    build_engine_parts(target, [target], config, remote=remote)
    remote.attach.assert_called_once()


def test_quantising_is_refused_where_it_would_be_ignored(target):
    with pytest.raises(StartupError, match="quantize int8 needs the native CPU kernels"):
        Engine(target, device="cpu", dtype="float32", quantize="int8")
    with pytest.raises(StartupError, match="quantize must be none, int8 or int4"):
        Engine(target, quantize="int2")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a compiler")
def test_kernels_were_built():
    """The build is allowed to fail at install, which would silently leave the native tests with nothing to run."""
    architecture = name_architecture(platform.machine())
    wanted = [name for name, build in INSTRUCTION_SETS.items() if build.architecture == architecture]
    assert wanted[-1:] == NATIVE[-1:]


@pytest.mark.skipif("neon" not in EMULATED, reason="needs QEMU")
def test_an_arm_cpu_without_dot_products_is_refused(target, monkeypatch):
    with closing(start_neon("cortex-a72")) as library:
        monkeypatch.setattr(select, "load_library", {"neon": library}.get)
        monkeypatch.delenv("OUTRIDER_KERNELS", raising=False)
        assert Engine(target, device="cpu").info.fallback_reason == "this CPU lacks their instructions"


@all_builds
def test_hidden_states_are_stored_in_bfloat16_and_joined(backend):
    native, values = create_backend(backend), torch.randn(20, 37).bfloat16()
    table = native.create_packer().pack_embedding(LinearWeight.dense(values))
    ops, states = native.create_kernels(), native.create_cache([], 2).allocate_hidden_states(37)

    def forward(batch):
        x = ops.scale(ops.embed(batch, table), 0.3)
        ops.store_hidden(batch, x, states)
        return ops.concat(x, ops.load_hidden(batch, states))

    joined = native.compile(forward, (), None)(ForwardBatch.of([SequenceInput(range(20), 0, [1, 0], 20)]))
    scaled = values.float() * 0.3
    np.testing.assert_array_equal(joined, torch.cat([scaled, scaled.bfloat16().float()], 1))


@all_builds
def test_instruction_set_can_be_forced(target, backend, monkeypatch):
    monkeypatch.setenv("OUTRIDER_KERNELS", backend)
    info = Engine(target, device="cpu").info
    assert (info.backend, info.dtype, info.fallback_reason) == (backend, "bfloat16", None)


def test_without_kernels_it_runs_on_torch_and_says_why(target, monkeypatch):
    monkeypatch.delenv("OUTRIDER_KERNELS", raising=False)
    monkeypatch.setattr(select, "load_library", lambda name: None)
    engine = Engine(target, target, device="cpu")
    assert engine.info.backend == "torch"
    assert "not built" in engine.info.fallback_reason
    assert reply(engine, speculation=4).speculation.accepted > 10
    monkeypatch.setitem(os.environ, "OUTRIDER_KERNELS", "avx2")
    with pytest.raises(StartupError, match="avx2 kernels, but they were not built"):
        Engine(target, device="cpu")


@pytest.mark.parametrize(("has_instructions", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_torch_takes_bfloat16_only_where_it_is_not_emulated(monkeypatch, has_instructions, dtype):
    monkeypatch.setenv("OUTRIDER_KERNELS", "torch")
    features = {"architecture": "x86_64", "avx512_f": True, "avx512_bf16": has_instructions}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    backend = select.choose_backend(EngineConfig(device="cpu", threads=torch.get_num_threads()), torch.bfloat16)
    assert backend.dtype == dtype
