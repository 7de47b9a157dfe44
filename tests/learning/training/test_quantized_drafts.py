"""A draft in a quantized safetensors checkpoint trains from its dequantized weights."""

import json

import pytest

from outrider.models.checkpoint import Checkpoint, open_replacement
from outrider_learning.registry.checkpoints import CheckpointStore
from tests.engine.models.quantized.archive import extract
from tests.engine.rig import oracle
from tests.learning.training.test_training import train


@pytest.mark.full  # test_gguf.py trains a quantized draft too
@pytest.mark.parametrize("case", ["compressed-mixed", "awq", "autogptq-desc-act"])
def test_a_learned_version_is_a_plain_checkpoint_that_can_replace_it(storage, traffic, tmp_path, case):
    draft = extract(tmp_path / "cases") / case
    result = train(storage, draft, traffic, learning_rate=0.01)
    assert result.error is None and result.comparison.gain > 0
    with CheckpointStore(storage).fetch(result.stored, storage.downloads) as folder:
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        learned = open_replacement(folder, Checkpoint(draft).config)
        assert learned.dtype == Checkpoint(draft).dtype
        assert oracle(folder).get_input_embeddings().weight.equal(Checkpoint(draft).read_embedding().float())
