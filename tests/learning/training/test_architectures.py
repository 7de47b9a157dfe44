"""A draft model of any family trains, and what it learned serves."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.core.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, open_replacement
from outrider_learning.training import distill
from outrider_learning.training.distill import Student
from tests.architectures import ARCHITECTURES, MULTIMODAL, write_architecture, write_multimodal
from tests.engine.models.test_architectures import CONTEXT, errors_by_token, run_in_pieces
from tests.engine.rig import create_runner, oracle_logits

_USUAL = ("gpt-oss", "mixtral", "multimodal qwen3_5")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in _USUAL else pytest.mark.full)
        for name in (*ARCHITECTURES, *(f"multimodal {kind}" for kind in MULTIMODAL))
    ],
)
def test_a_student_computes_what_serves_and_its_saved_weights_serve(name, tmp_path, traffic, monkeypatch):
    monkeypatch.setattr(distill, "is_fast_at_bf16", lambda device: False)
    write = write_multimodal if name.startswith("multimodal") else write_architecture
    base, learned = Checkpoint(write(tmp_path / "base", name.split()[-1])), tmp_path / "learned"
    student, runner = Student(base, torch.device("cpu")), create_runner(base.folder, "torch")
    traces = [record.trace for record in traffic[:3]]

    served = [compute_served(runner, trace) for trace in traces]
    with torch.no_grad():
        trained = student.compute_logits(traces)
    assert errors_by_token(trained.numpy(), torch.cat(served).numpy()).max() < 1e-4

    before = student.train(traces, "forward-kl", 0, lambda done: None)
    student.train(traces, "forward-kl", 3e-3, lambda done: None)
    learned.mkdir()
    student.save(learned)
    reopened = Student(open_replacement(learned, base.config), torch.device("cpu"))
    assert reopened.train(traces, "forward-kl", 0, lambda done: None) < before - 0.01
    _, report = AutoModelForCausalLM.from_pretrained(learned, output_loading_info=True)
    assert not any(report.values())
    logits = run_in_pieces(create_runner(learned, "torch"))[: len(CONTEXT)]
    assert errors_by_token(logits, oracle_logits(learned, CONTEXT)).max() < 1e-4


def compute_served(runner, trace):
    sequence = SequenceInput(trace.tokens[:-1].tolist(), 0, range(32), len(trace.verdicts))
    return torch.tensor(runner.execute([sequence])[0])
