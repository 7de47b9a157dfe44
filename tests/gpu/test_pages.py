"""The Triton kernels on a cache with pools, whose pages are in another order than the blocks, or gone."""

import numpy as np
import pytest
import torch

from outrider.core.batch import SequenceInput
from outrider.core.page_pool import PoolSize
from tests.adapters import write_adapter
from tests.architectures import write_architecture
from tests.engine.rig import assert_idle, params
from tests.engine.test_pooled_caches import PROMPT, small_pools
from tests.gpu.rig import both_runners, create_engine_on, keep_path
from tests.mtp_layers import write_with_mtp


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_sliding_layer_reads_and_moves_only_the_pages_of_its_window(deterministic, tmp_path):
    folder = write_architecture(tmp_path, "gemma3", num_hidden_layers=1, layer_types=["sliding_attention"])
    ours, reference = both_runners(folder, deterministic=deterministic)
    ours.resize_cache(40, PoolSize(9, 4))
    ours.write_pages(ours._backend.upload(np.array([[0, 0, 0], [5, 2, 9], [0, 3, 1]])))
    slots, blocks, logits = ours.cache.layers[0].slots, [5, 2, 9], []
    reference.execute([SequenceInput(range(30), 0, blocks, 0)])
    slots[:] = torch.nan
    slots[48:62] = reference.cache.layers[0][32:46]  # the second block's, since the window has left the first
    for runner in (ours, reference):
        logits.append(runner.execute([SequenceInput([1, 2, 3, 4, 5], 30, blocks, 5, [-1, -1, 0, 1])]))
        keep_path(runner, blocks, 31, [1, 3])
        logits[-1] += runner.execute([SequenceInput([6], 33, blocks, 1)])
    np.testing.assert_allclose(*map(np.concatenate, logits), atol=3e-4, equal_nan=False)
    assert slots[:16].isnan().all()  # padding has a page of its own


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_a_whole_engine_in_small_pools_gives_torchs_replies(name, tmp_path):
    """Two choices share a prefill, and an adapter runs beside them. Then a next turn resumes from the cache."""
    model = tmp_path / "target"
    if name == "qwen3.5":
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        write_with_mtp(model, linear_num_key_heads=1, linear_num_value_heads=2, **layers)
    else:
        write_architecture(model, name, num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    adapters = {"tuned": write_adapter(tmp_path / "tuned", model, r".*\.(o|out)_proj")}
    drafts, other = ([model, "mtp"], "mtp") if name == "qwen3.5" else ([model, "self"], "self")
    with small_pools(7, 6):
        engines = [create_engine_on(kernels, model, drafts, lora_modules=adapters) for kernels in ("triton", "torch")]
    requests = [
        params(max_tokens=6, temperature=1, seed=1, speculation={"drafter": "model", "tree": [2, 1]}),
        params(max_tokens=3, temperature=1, seed=2, speculation={"drafter": other, "length": 1}),
        params(max_tokens=3, lora="tuned", speculation={"drafter": other, "length": 1}),
    ]
    replies = []
    for engine in engines:
        first = engine.generate([PROMPT[:30], PROMPT[:30], PROMPT[:3]], requests)
        replies.append([*first, *engine.generate([PROMPT[:30] + first[0].token_ids], params(max_tokens=1))])
        assert_idle(engine)
    for ours, theirs in zip(*replies, strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(*([entry.logprob for entry in one.logprobs] for one in (ours, theirs)), atol=1e-3)
    assert replies[0][0].speculation.accepted >= 2
    assert [each.usage.cached_tokens for each in replies[0]] == [0, 16, 0, 32]
