"""With `deterministic`, a token's logits have the same bits however it reaches the Triton kernels."""

import numpy as np
import pytest
import torch

from outrider import StartupError
from outrider.config import EngineConfig
from outrider.core.batch import SequenceInput
from outrider.kernels.cuda import tiling
from outrider.kernels.select import choose_backend
from outrider.tree import ROOT
from tests import tiny
from tests.engine.rig import NATIVE
from tests.gpu.rig import DEVICE, both_runners, keep_path, round_rows_alike

CONTEXT, TOKENS = 189, [11, 52, 93, 134, 175]  # these cross from one tile of keys, and one split, into the next
SIZES = {"num_key_value_heads": 1, "num_hidden_layers": 1}
BLOCKS, OTHER_BLOCKS = list(range(13)), list(range(13, 40))


@pytest.fixture(autouse=True)
def small_splits(monkeypatch):
    monkeypatch.setattr(tiling, "FIXED_SPLIT", 64)
    monkeypatch.setattr(tiling, "Tile", lambda *shape, tile=tiling.Tile: tile(*shape)._replace(extra_splits=8))
    with round_rows_alike():
        yield


def compute_in_every_way(folder, dtype, deterministic):
    """Returns the logits of TOKENS, which follow a context of random keys and values."""
    runner = both_runners(folder, dtype, deterministic)[0]
    generator = torch.Generator().manual_seed(0)
    for layer in runner.cache.layers:
        layer.copy_(torch.randn(layer.shape, generator=generator))

    def chunk(start, end):
        return SequenceInput(TOKENS[start:end], CONTEXT + start, BLOCKS, end - start)

    def run(sequence, *before):
        return runner.execute([*before, sequence])[-1]

    def count_splits(token):
        return runner._forward._batches[-1].num_splits[token]

    ways = {"alone": [run(chunk(index, index + 1)) for index in range(5)]}
    ways["in chunks"] = [run(chunk(0, 2)), run(chunk(2, 5))]
    assert count_splits(0) > 1
    # The other sequence leaves too few of the fixed splits, so one program takes the whole context.
    ways["in a batch"] = [run(chunk(0, 5), SequenceInput([1, 2, 3], 420, OTHER_BLOCKS, 1))]
    assert count_splits(3) == 1 or not deterministic
    tree = SequenceInput(
        [TOKENS[0], 7, TOKENS[1], 8, 9, TOKENS[2], TOKENS[3]], CONTEXT, BLOCKS, 7, [ROOT, ROOT, 0, 1, 1, 4]
    )
    verified = run(tree)[[0, 2, 5, 6]]
    keep_path(runner, BLOCKS, CONTEXT + 1, [1, 4, 5])
    ways["in a tree"] = [verified, run(chunk(4, 5))]
    return {name: np.concatenate(parts) for name, parts in ways.items()}


@pytest.mark.parametrize(
    ("dtype", "window"),
    [(torch.float32, None), (torch.bfloat16 if DEVICE.type == "cuda" else torch.float16, 70)],
)
def test_logits_have_the_same_bits_alone_in_a_batch_in_chunks_and_in_a_tree(tmp_path, dtype, window):
    folder = tiny.write_checkpoint(tmp_path, "mistral", sliding_window=window, **SIZES)
    ways = compute_in_every_way(folder, dtype, deterministic=True)
    assert [name for name, logits in ways.items() if logits.tobytes() != ways["alone"].tobytes()] == []


def test_without_the_flag_they_differ_by_rounding(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, **SIZES)
    alone, *others = compute_in_every_way(folder, torch.float32, deterministic=False).values()
    for logits in others:
        np.testing.assert_allclose(logits, alone, atol=2e-4)
    assert any(logits.tobytes() != alone.tobytes() for logits in others)


def test_the_flag_is_honoured_or_refused_by_each_back_end(monkeypatch):
    def choose(kernels, device, deterministic):
        monkeypatch.setenv("OUTRIDER_KERNELS", kernels)
        return choose_backend(EngineConfig(device=device, deterministic=deterministic, threads=1), torch.bfloat16)

    plain, deterministic = (choose("triton", DEVICE.type, flag) for flag in (False, True))
    assert (plain.is_batch_invariant, deterministic.is_batch_invariant) == (False, True)
    assert plain.describe() != deterministic.describe()  # so they have separate speed profiles
    for name in NATIVE[:1]:
        assert choose(name, "cpu", True).describe() == choose(name, "cpu", False).describe()
    with pytest.raises(StartupError, match=r"deterministic needs .* OUTRIDER_KERNELS is torch"):
        choose("torch", DEVICE.type, True)
