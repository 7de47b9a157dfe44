"""On each CPU back end, a GGUF model's logits are those of its dequantized weights in transformers."""

import pytest

from tests import tiny
from tests.engine.rig import MAX_DIVERGENCE, measure_divergence
from tests.gguf_files import write_gguf

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "MXFP4", "Q3_K", "IQ4_NL", "Q2_K"])
def test_logits_are_within_the_stated_divergence(tmp_path, kind):
    folder = tiny.write_checkpoint(tmp_path / "model", tie_word_embeddings=True, initializer_range=0.04, **SIZES)
    path = write_gguf(folder, tmp_path / "model.gguf", (kind,))
    for backend, limit in MAX_DIVERGENCE.items():
        assert measure_divergence(path, backend, folder) < limit
