"""The target's own MTP layer on the Triton kernels."""

import numpy as np
import pytest

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.models.checkpoint import Checkpoint
from outrider.runner.model_runner import LocalModelRunner
from outrider.speculative.heads.mtp import MtpRunner
from outrider.speculative.heads.mtp_weights import MtpWeights
from tests.gpu.rig import both_runners
from tests.mtp_layers import mtp_logits, random_layer, write_version, write_with_mtp

TOKENS = [9, 4, 77, 12, 30]


def draft(runner, backend):
    sequences = [SequenceInput(TOKENS[1:], 0, [0], 1)]
    runner.fuse(backend.upload_batch(ForwardBatch.of(sequences)), backend.upload(np.arange(len(TOKENS) - 1)))
    return runner.execute(sequences)[0][0]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_it_follows_the_formula_and_a_swap_in_place_leaves_the_base_alone(tmp_path, kind):
    folder, base = write_with_mtp(tmp_path / "target", kind), random_layer(kind)
    target, backend = Checkpoint(folder), both_runners(folder)[0]._backend
    model = LocalModelRunner(target, backend, 4, 64, aux_layers=[target.config.num_layers])
    model.execute([SequenceInput(TOKENS[:-1], 0, [0], 1)])
    runner = MtpRunner(MtpWeights(target), backend, 4, model.aux_states, model.embedding, None, model.output_layer)

    first, second = (write_version(tmp_path / str(seed), folder, random_layer(kind, seed)) for seed in (1, 2))
    learned = runner.with_weights(MtpWeights(target, first), lambda _: None, is_additional=True)
    assert learned.swap_weights(learned.with_weights(MtpWeights(target, second), lambda _: None))[0] is learned
    changed = {key: value for key, value in random_layer(kind, 2).items() if ".experts." not in key}
    for each, tensors in (runner, base), (learned, base | changed):
        np.testing.assert_allclose(draft(each, backend), mtp_logits(tensors, folder, TOKENS, []), atol=0.03)
