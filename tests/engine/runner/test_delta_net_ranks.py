"""Models whose caches have pools, across gloo ranks. In Qwen3.5, each has a share of the DeltaNet heads."""

import numpy as np
import pytest

from tests.architectures import write_architecture
from tests.engine.rig import create_engine, reply
from tests.engine.runner.test_tensor_parallel import run_two_ranks


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_two_ranks_with_a_tree_give_the_plain_reply_of_one(name, tmp_path):
    folder = write_architecture(tmp_path / "model", name)
    tokens, logprobs, accepted = run_two_ranks(folder, tmp_path / "meeting")
    expected = reply(create_engine(folder, dtype="float32"), speculation="off")
    assert (tokens, accepted) == (list(expected.token_ids), 17)
    np.testing.assert_allclose(logprobs, [entry.logprob for entry in expected.logprobs], atol=1e-4)
