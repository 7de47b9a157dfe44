"""A model across gloo ranks. tests/cluster/deployments/test_ranks.py serves one."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from outrider import Engine, StartupError
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import Shard
from outrider.runner.tensor_parallel import Ranks
from tests import tiny
from tests.adapters import write_adapter
from tests.architectures import write_architecture
from tests.engine.rig import PROMPT, oracle_logits
from tests.gguf_files import write_gguf

RANK = """
import json, sys
from dataclasses import replace
from pathlib import Path
from outrider.runner.tensor_parallel import Ranks, follow
meeting, folder, rank, prompt, *adapter = sys.argv[1:]
if rank != "0":
    follow(Ranks(2, Path(meeting)), int(rank))
from outrider import Engine, SamplingParams
modules, ranks = dict(zip(adapter, adapter)), Ranks(2, Path(meeting))
engine = Engine(folder, folder, device="cpu", dtype="float32", kv_cache_gb=0.01, ranks=ranks, lora_modules=modules)
options = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0, speculation={"tree": [3, 2, 2]})
*_, reply = engine.generate(
    [json.loads(prompt)] * (1 + len(modules)), [replace(options, lora=name) for name in (None, *modules)]
)
print(json.dumps([reply.token_ids, [entry.logprob for entry in reply.logprobs], reply.speculation.accepted]))
"""


def run_two_ranks(model, meeting, *adapter):
    """Returns a reply's tokens, their logprobs, and how many were accepted drafts."""
    first, second = (
        subprocess.Popen(
            [sys.executable, "-c", RANK, meeting, model, rank, str(PROMPT), *adapter], stdout=subprocess.PIPE
        )
        for rank in "01"
    )
    try:
        result = json.loads(first.communicate(timeout=180)[0])
        assert second.wait(60) != 0  # it notices that rank 0 has gone
    finally:
        first.kill()
        second.kill()
    return result


@pytest.mark.parametrize(
    ("family", "settings", "gguf_types"),
    [
        ("llama", {}, ()),
        pytest.param("granite", tiny.GRANITE, (), marks=pytest.mark.full),
        pytest.param(
            "llama", {"intermediate_size": 96}, ("Q4_0", "Q8_0"), marks=pytest.mark.full
        ),  # ranks share a group
    ],
)
def test_two_ranks_match_transformers_with_biases_and_widths_that_do_not_divide(tmp_path, family, settings, gguf_types):
    sizes = {"intermediate_size": 97, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    folder = tiny.write_checkpoint(tmp_path / "model", family, **sizes | settings)
    model = write_gguf(folder, tmp_path / "model.gguf", gguf_types) if gguf_types else folder
    assert tiny.VOCAB_SIZE % 2
    tokens, logprobs, accepted = run_two_ranks(model, tmp_path / "meeting")
    expected = torch.tensor(oracle_logits(folder, PROMPT + tokens)[len(PROMPT) - 1 : -1]).log_softmax(1)
    assert (tokens, accepted) == (expected.argmax(1).tolist(), 17)
    np.testing.assert_allclose(logprobs, expected.amax(1), atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["phi4-mini", "qwen3.5"])
def test_two_ranks_share_an_adapter_with_one_kv_head_and_widths_that_do_not_divide(tmp_path, name):
    base = write_architecture(tmp_path / "model", name, intermediate_size=97, num_key_value_heads=1)
    adapter = write_adapter(tmp_path / "adapter", base)
    tokens, logprobs, _ = run_two_ranks(base, tmp_path / "meeting", adapter)
    expected = torch.tensor(oracle_logits(adapter / "merged", PROMPT + tokens)[len(PROMPT) - 1 : -1]).log_softmax(1)
    assert tokens == expected.argmax(1).tolist()
    np.testing.assert_allclose(logprobs, expected.amax(1), atol=1e-4)


def test_a_rank_reads_only_its_part(target):
    key, shape = "model.layers.0.mlp.down_proj.weight", (64, 96)
    whole, part = (Checkpoint(target, shard=shard).read(key, *shape, split=1) for shard in (Shard(), Shard(1, 2)))
    assert part.equal(whole[:, 48:])


@pytest.mark.parametrize(
    ("size", "named"), [(3, "num_attention_heads, which is 20"), (2, "num_key_value_heads, which is 5")]
)
def test_heads_that_do_not_divide_are_refused_by_name(tmp_path, size, named):
    target = tiny.write_checkpoint(tmp_path / "model", hidden_size=80, num_attention_heads=20, num_key_value_heads=5)
    with pytest.raises(StartupError, match=named):
        Engine(target, ranks=Ranks(size, tmp_path / "meeting"))
