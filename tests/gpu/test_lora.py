"""LoRA adapters on the Triton back end."""

from unittest import mock

import numpy as np
import pytest
import torch

from outrider.core.batch import SequenceInput
from outrider.kernels.cuda import lora
from outrider.kernels.reference.lora import add_updates
from outrider.models.checkpoint import Checkpoint
from outrider.models.lora.adapter import open_adapters
from outrider.models.lora_stack import LoraStack, Update
from tests.engine.rig import PROMPT, params
from tests.gpu.rig import DEVICE, HALF_TYPES, both_runners, create_engine_on, round_rows_alike


@pytest.mark.parametrize("dtype", [torch.float32, *(pytest.param(each, marks=pytest.mark.full) for each in HALF_TYPES)])
def test_the_kernels_match_the_reference_with_the_same_bits_in_any_batch(dtype):
    """The input takes two splits, one update two tiles of ranks, and another two tiles of columns."""
    torch.manual_seed(0)
    shapes = [[(3, 270, 5), (2, 7, 280)], [], [(19, 30, 0)]]  # rank, width and first column
    updates = [[Update(torch.randn(r, 1030) / 30, torch.randn(w, r), first) for r, w, first in own] for own in shapes]
    stack, adapters = LoraStack.pack(updates, DEVICE, dtype), torch.tensor([3, 0, 1, 2, 1] + [0] * 12 + [3]).int()
    x, output, adapters = (
        torch.randn(18, 1030).to(DEVICE, dtype),
        torch.randn(18, 290).to(DEVICE, dtype),
        adapters.to(DEVICE),
    )
    rows = torch.tensor([17, 2], device=DEVICE)
    with round_rows_alike():
        together = lora.add_updates(adapters, None, x, output.clone(), stack)
        assert lora.add_updates(adapters, rows, x[rows], output[rows], stack).equal(together[rows])
    assert together[adapters == 0].equal(output[adapters == 0])
    expected = add_updates(adapters, x.float(), output.float(), stack)
    torch.testing.assert_close(together.float(), expected, rtol=0, atol=1e-4 if dtype is torch.float32 else 0.2)


@pytest.mark.full
def test_a_graphs_arrays_serve_batches_with_and_without_adapters(odd_target, odd_adapters):
    runners = both_runners(odd_target, adapters=open_adapters(odd_adapters, Checkpoint(odd_target)))
    for numbers in ((1, 0, 2), (0, 0, 0), (2, 2, 0)):
        batch = [SequenceInput(PROMPT[: 3 + n], 0, [n], 1 + n, adapter=number) for n, number in enumerate(numbers)]
        np.testing.assert_allclose(*(np.concatenate(runner.execute(batch)) for runner in runners), atol=3e-4)


@pytest.mark.full
def test_an_engine_overlaps_steps_with_adapters_and_trees(target, adapters):
    options = {"max_tokens": 4, "speculation": {"drafter": "self", "tree": [2]}}
    each = [params(lora=name, **options) for name in (*adapters, None)]
    engines = [create_engine_on(kernels, target, "self", lora_modules=adapters) for kernels in ("triton", "torch")]
    ours, expected = ([output.token_ids for output in engine.generate([PROMPT[:4]] * 3, each)] for engine in engines)
    assert ours == expected


@pytest.mark.full
def test_a_model_without_adapters_launches_and_allocates_nothing_for_them(target):
    with mock.patch.object(lora, "kernels", None), mock.patch.object(lora.TokenAdapters, "numbers", None):
        ours, expected = (runner.execute([SequenceInput([1], 0, [0], 1)])[0] for runner in both_runners(target))
    np.testing.assert_allclose(ours, expected, atol=3e-4)
