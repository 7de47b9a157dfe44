"""Learning, where the draft model runs through transformers' modules."""

import pytest
import torch

from outrider.models.checkpoint import Checkpoint, open_replacement
from outrider_learning.training import distill
from outrider_learning.training.distill import Student
from tests.engine.models.test_architectures import errors_by_token
from tests.engine.rig import create_runner
from tests.fallback_models import write_model
from tests.learning.training.test_architectures import compute_served


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["gpt2", "qwen2_moe", "gpt_neox"])
def test_such_a_draft_model_learns_and_then_serves_what_it_learned(model_type, tmp_path, traffic, monkeypatch):
    monkeypatch.setattr(distill, "is_fast_at_bf16", lambda device: False)
    base, learned = Checkpoint(write_model(tmp_path / "base", model_type)), tmp_path / "learned"
    student, traces = Student(base, torch.device("cpu")), [record.trace for record in traffic[:3]]
    before = student.train(traces, "forward-kl", 0, lambda done: None)
    student.train(traces, "forward-kl", 3e-3, lambda done: None)
    learned.mkdir()
    student.save(learned)

    reopened = Student(open_replacement(learned, base.config), torch.device("cpu"))
    assert reopened.train(traces, "forward-kl", 0, lambda done: None) < before - 0.01
    served = compute_served(create_runner(learned, "torch"), traces[0])
    assert errors_by_token(reopened.compute_logits(traces[:1]).detach().numpy(), served.numpy()).max() < 1e-4
