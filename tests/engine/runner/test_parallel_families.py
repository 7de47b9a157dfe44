"""Mixtures of experts, shared KV heads and fused projections across two gloo ranks."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.architectures import write_architecture
from tests.engine.rig import PROMPT
from tests.engine.runner.test_tensor_parallel import run_two_ranks


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-oss", {"intermediate_size": 97}),  # biases, sinks, and experts whose width does not divide
        ("gemma4-moe", {}),  # both ranks hold the one global KV head
        ("qwen3-moe", {}),  # a tensor for each expert
        ("phi4", {"intermediate_size": 97}),
    ],
)
def test_two_ranks_match_transformers(tmp_path, name, settings):
    folder = write_architecture(tmp_path / "model", name, **settings)
    tokens, logprobs, accepted = run_two_ranks(folder, tmp_path / "meeting")
    # transformers' grouped product takes no odd width.
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    expected = oracle(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].detach().log_softmax(1)
    assert (tokens, accepted) == (expected.argmax(1).tolist(), 17)
    np.testing.assert_allclose(logprobs, expected.amax(1), atol=1e-4)
