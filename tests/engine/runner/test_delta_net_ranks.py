"""Qwen3.5 across gloo ranks, each with a share of the DeltaNet heads."""

import numpy as np
import pytest

from tests.architectures import write_architecture
from tests.engine.rig import create_engine, reply
from tests.engine.runner.test_tensor_parallel import run_two_ranks


@pytest.mark.full
def test_two_ranks_with_a_tree_give_the_plain_reply_of_one(tmp_path):
    folder = write_architecture(tmp_path / "model", "qwen3.5")
    tokens, logprobs, accepted = run_two_ranks(folder, tmp_path / "meeting")
    expected = reply(create_engine(folder, dtype="float32"), speculation="off")
    assert (tokens, accepted) == (list(expected.token_ids), 17)
    np.testing.assert_allclose(logprobs, [entry.logprob for entry in expected.logprobs], atol=1e-4)
