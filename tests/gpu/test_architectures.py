import numpy as np
import pytest

from outrider.core.batch import SequenceInput
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.cuda.self_check import find_fault
from outrider.models.checkpoint import Checkpoint
from tests.architectures import ARCHITECTURES, write_architecture
from tests.gpu.rig import DEVICE, HALF_TYPES, both_runners, keep_path, random_tree

# Between them, these have nearly every feature of the others.
_USUAL = {("gemma4-small", False), ("gpt-oss", True), ("qwen3.5-moe", False)}


@pytest.mark.parametrize(
    ("name", "deterministic"),
    [
        pytest.param(name, deterministic, marks=[] if (name, deterministic) in _USUAL else pytest.mark.full)
        for name in ARCHITECTURES
        for deterministic in (False, True)
    ],
)
def test_a_prompt_a_tree_and_its_path_match_the_reference(name, deterministic, tmp_path):
    runners = both_runners(write_architecture(tmp_path, name), deterministic=deterministic)
    rng, blocks = np.random.default_rng(0), [5, 2, 9]
    length = 35 if name == "ministral3" else 11  # past the window, or past the first change of the queries' scale
    prompt, tree = rng.integers(256, size=length).tolist(), random_tree(rng, 5)
    path, logits = tree.follow(tree.tokens_to(4)), []
    for runner in runners:
        sequence = SequenceInput(prompt + tree.tokens, 0, blocks, 7, tree.parents)
        logits.append(runner.execute([SequenceInput([1, 2], 0, [3], 1), sequence]))
        keep_path(runner, blocks, length, path)
        logits[-1] += runner.execute([SequenceInput([4], length + len(path), blocks, 1)])
    np.testing.assert_allclose(*map(np.concatenate, logits), atol=3e-4)


@pytest.mark.full
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_check_at_start_passes_in_half_precision(name, dtype, tmp_path):
    assert find_fault(TritonBackend(DEVICE, dtype, 1), Checkpoint(write_architecture(tmp_path, name)).config) is None
