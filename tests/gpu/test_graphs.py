"""When CUDA graphs are captured and destroyed. A CPU has none, so there the tests watch the calls."""

import contextlib
import threading
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from outrider import StartupError
from outrider.core.batch import SequenceInput
from outrider.kernels.cuda import graphs, packing
from outrider.kernels.cuda.backend import GRAPH_SIZES
from outrider.kernels.cuda.forward import GraphedForward
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import SkippedLayers
from outrider.names import SHARED
from outrider.speculative.goodput.cost_model import KNOTS
from outrider.speculative.heads.checkpoint import HeadCheckpoint
from outrider.speculative.heads.eagle import EagleRunner
from outrider.speculative.versions.weights import DraftWeights
from tests import tiny
from tests.engine.rig import oracle_logits
from tests.gpu.rig import both_runners
from tests.heads import write_own_head

PASS = [SequenceInput([1, 2], 0, [0], 1)]


def ignore(fraction):
    pass


@pytest.fixture
def captured(monkeypatch):
    seen, capture = [], GraphedForward.capture
    monkeypatch.setattr(
        GraphedForward, "capture", lambda forward, sizes: seen.append(forward) or capture(forward, sizes)
    )
    return seen


def test_small_graphs_are_profiled_and_large_ones_waste_little():
    """Beyond 128 tokens the cost curve is close to a line, so padding costs in proportion."""
    assert {size for size in GRAPH_SIZES if size <= 128} <= set(KNOTS)
    assert all(3 * larger <= 4 * size for size, larger in pairwise(GRAPH_SIZES) if size >= 128)


def test_a_draft_is_captured_as_it_loads_unless_it_is_copied_in_place(target, wrong_draft, tmp_path, captured):
    runner, tied = both_runners(target)[0], tiny.write_checkpoint(tmp_path, tie_word_embeddings=True)
    drafter = SimpleNamespace(runners={SHARED: runner}, base=runner)
    drafter.swap = lambda runner, domain: drafter.runners.update({domain: runner})
    weights = DraftWeights("model", (drafter, runner, Checkpoint), max_domains=1)
    assert captured == [runner._forward]
    for folder, domain, is_new in [
        (wrong_draft, SHARED, 1),  # the base is never overwritten
        (wrong_draft, SHARED, 0),
        (target, "law", 1),
        (wrong_draft, "law", 0),
        (tied, SHARED, 1),
    ]:
        expected = len(captured) + is_new
        loaded = weights.load(folder, "v1", ignore, domain)
        assert len(captured) == expected
        weights.swap(loaded)
        serving = drafter.runners[domain]
        np.testing.assert_allclose(serving.execute(PASS)[0], oracle_logits(folder, [1, 2])[1:], atol=2e-4)
        assert serving._forward in captured and len(captured) == expected

    weights.swap(weights.load(None, "base", ignore))
    assert drafter.runners[SHARED] is runner and len(captured) == expected
    np.testing.assert_allclose(runner.execute(PASS)[0], oracle_logits(target, [1, 2])[1:], atol=2e-4)


def test_a_heads_next_version_is_copied_in_place(target, tmp_path, captured):
    model, config = both_runners(target, aux_layers=range(3))[0], Checkpoint(target).config
    first, second = (HeadCheckpoint(write_own_head(tmp_path / name, "eagle", target), config) for name in "ab")
    read, vocabulary = second.read, second.read_vocabulary().flip(0)
    second.read, second.read_vocabulary = lambda *args, **named: -read(*args, **named), lambda: vocabulary
    runner, fresh = (
        EagleRunner(each, model._backend, 4, model.aux_states, model.embedding, None) for each in (first, second)
    )
    assert captured[1:] == [runner._fuse, runner._forward, fresh._fuse, fresh._forward]

    assert runner.swap_weights(runner.with_weights(second, ignore))[0] is runner
    assert len(captured) == 5
    assert runner.vocabulary.tolist() == vocabulary.tolist()
    np.testing.assert_array_equal(runner.execute(PASS), fresh.execute(PASS))


def test_a_failed_capture_stops_a_start_and_is_never_retried_while_serving(target, monkeypatch, caplog):
    runner, reference = both_runners(target)
    capture = mock.Mock(side_effect=torch.OutOfMemoryError("out of memory"))
    monkeypatch.setattr(GraphedForward, "capture", capture)
    with pytest.raises(StartupError, match="graphs could not be captured: out of memory"):
        both_runners(target)

    additional = runner.with_weights(Checkpoint(target), ignore, is_additional=True)
    skipping = runner.with_skipped_layers(SkippedLayers(), is_reused=False)
    skipping.capture_in_background()
    for thread in threading.enumerate():
        if thread.name == "capture":
            thread.join()
    for each in (additional, skipping):
        np.testing.assert_allclose(each.execute(PASS), reference.execute(PASS), atol=2e-4)
    assert (capture.call_count, caplog.text.count("runs slowly")) == (3, 2)


def test_graphs_that_are_dropped_during_a_capture_outlive_it_and_share_no_stream(monkeypatch):
    events = []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            events.append("begin")

        def capture_end(self):
            events.append("end")

        def __del__(self):
            events.append("destroy")

    cuda = mock.Mock(mem_get_info=lambda: (0, 0), stream=mock.Mock(return_value=contextlib.nullcontext()))
    replaced = {"torch": mock.Mock(cuda=cuda), "CUDAGraph": Graph, "Stream": lambda priority: mock.Mock()}
    for name, value in (replaced | {"_spare_streams": [], "_retired": []}).items():
        monkeypatch.setattr(graphs, name, value)
    old = [graphs.Graphs({1: list})]
    new = graphs.Graphs({1: old.clear})
    assert events == ["begin", "end", "begin", "end", "destroy"]
    third = graphs.Graphs({1: list})
    streams = [call.args[0] for call in cuda.stream.call_args_list]
    assert streams[0] is streams[2] is not streams[1]
    del new, third
    assert events.count("destroy") == 3


def test_weights_are_copied_on_their_own_stream_after_the_queued_steps(monkeypatch):
    calls = mock.MagicMock()
    monkeypatch.setattr(packing, "_loading_stream", lambda device: calls.loading)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "serving")
    monkeypatch.setattr(torch.cuda, "stream", calls.switch)
    placed = packing._copy_aside(torch.arange(3.0), torch.device("cpu"), torch.bfloat16)
    assert (placed.tolist(), placed.dtype) == ([0, 1, 2], torch.bfloat16)
    assert calls.mock_calls[:2] == [mock.call.loading.wait_stream("serving"), mock.call.switch(calls.loading)]
