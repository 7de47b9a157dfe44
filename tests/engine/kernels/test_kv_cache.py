"""Layers with different cache specs share one KV cache."""

import numpy as np
import pytest

from outrider.core.batch import SequenceInput
from outrider.models.config import LayerSpec, ModelConfig, RopeSpec
from outrider.models.dummy_weights import RandomWeights
from outrider.runner.model_runner import LocalModelRunner
from outrider.tree import ROOT
from tests.engine.emulation.builds import every_build
from tests.engine.rig import create_backend, keep_path


def layer(num_kv_heads, head_dim):
    rope = RopeSpec(tuple(0.7**index for index in range(head_dim // 2)))
    sizes = {"num_heads": 4, "num_kv_heads": num_kv_heads, "head_dim": head_dim, "intermediate_size": 64}
    return LayerSpec(**sizes, attention_scale=head_dim**-0.5, rope=rope)


def create_runner(backend):
    layers = layer(2, 16), layer(1, 40), layer(2, 16), layer(4, 8)
    config = ModelConfig(vocab_size=96, hidden_size=64, max_positions=64, norm_epsilon=1e-5, layers=layers)
    return LocalModelRunner(RandomWeights(config), create_backend(backend), 40, 64)


@pytest.mark.parametrize("backend", ["torch", *every_build()])
def test_an_accepted_path_is_kept_in_every_group_of_layers(backend):
    context, blocks = list(range(15)), [37, 2]
    chain = [SequenceInput([*context, 21, 23, 9], 0, [5, 6], 1)]
    runner = create_runner(backend)
    expected = np.array(runner.execute(chain)[0])
    runner.execute([SequenceInput([*context, 20, 21, 22, 23], 0, blocks, 0, [ROOT, ROOT, 0, 1])])
    keep_path(runner, blocks, len(context), [1, 3])
    [logits] = runner.execute([SequenceInput([9], len(context) + 2, blocks, 1)])

    np.testing.assert_allclose(logits, expected, atol=1e-4 if backend == "torch" else 0)
    np.testing.assert_allclose(logits, create_runner("torch").execute(chain)[0], atol=0.1)
