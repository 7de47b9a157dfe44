"""The native mixture of experts, against its formula and against itself in other batches."""

import numpy as np
import pytest
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import CODES, WeightFormat
from tests.engine.emulation.builds import EMULATED, every_build
from tests.engine.rig import create_backend, native_backends
from tests.mixtures import REORDERED, Mixture, draw

WIDTH, SIZE = 300, 40
FORMATS = [WeightFormat.DENSE, *(each for each in CODES if each is not WeightFormat.FP8), REORDERED]
MIXED = [WeightFormat.Q4_K, WeightFormat.Q4_K, WeightFormat.Q6_K, WeightFormat.DENSE, REORDERED]


def compile_mixture(backend, mixture, x, logits, logit_rows_only=False):
    """Returns a function from some rows' numbers to their outputs."""
    native = create_backend(backend)
    packer, ops = native.create_packer(), native.create_kernels()
    tables, layer = [packer.pack_embedding(LinearWeight.dense(each)) for each in (x, logits)], mixture.pack(packer)

    def forward(batch):
        inputs = [ops.embed(batch, table) for table in tables]
        return ops.moe(*(ops.select_logit_rows(batch, each) if logit_rows_only else each for each in inputs), layer)

    compiled = native.compile(forward, (), None)

    def run(rows, num_logit_rows=None):
        count = len(rows) if num_logit_rows is None else num_logit_rows
        return torch.tensor(compiled(ForwardBatch.of([SequenceInput(rows, 0, range(len(rows)), count)])))

    return run


@native_backends
@pytest.mark.parametrize("kind", FORMATS)
def test_experts_of_each_format_give_the_formulas_result(backend, kind):
    mixture, x, logits = Mixture([kind], WIDTH, SIZE, renormalizes=False), draw(9, WIDTH), draw(9, 5)
    assert mixture.measure_error(compile_mixture(backend, mixture, x, logits)(range(9)), x, logits) < 0.03


@pytest.mark.parametrize("backend", every_build(full=EMULATED))
def test_a_token_has_the_same_bits_in_any_batch_of_mixed_formats(backend):
    mixture, x, logits = Mixture(MIXED, WIDTH, SIZE, bias=True), draw(600, WIDTH), draw(600, 5).round()
    logits[:, 1], logits[:, 3] = 9, -9  # one expert has more pairs than a wave, one has none, and the rest often tie
    run = compile_mixture(backend, mixture, x, logits)
    together = run(range(600))
    assert mixture.measure_error(together, x, logits) < 0.04
    for rows in (range(1), range(7, 9), range(20, 33), range(300, 500)):
        np.testing.assert_array_equal(run(rows), together[rows])
    last_rows = compile_mixture(backend, mixture, x, logits, logit_rows_only=True)
    assert not len(last_rows(range(9), 0))
    np.testing.assert_array_equal(last_rows(range(9), 2), together[7:9])


@native_backends
@pytest.mark.parametrize("top_k", [1, 3, 5])
def test_a_nan_among_the_logits_spoils_only_its_own_token(backend, top_k):
    mixture, x, logits = Mixture(FORMATS[:1], WIDTH, SIZE, top_k=top_k), draw(5, WIDTH), draw(5, 5)
    logits[0], logits[1, 4], logits[2], logits[3, :4] = torch.nan, torch.nan, -torch.inf, -torch.inf
    output = compile_mixture(backend, mixture, x, logits)(range(5))
    assert output[:3].isnan().all()
    assert mixture.measure_error(output[3:], x[3:], logits[3:]) < 0.03
