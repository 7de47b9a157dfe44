"""A draft model of any family trains, and what it learned serves."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from outrider.core.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, open_replacement
from outrider.models.config_reader import read_config
from outrider_learning.training import distill
from outrider_learning.training.causal_model import state_causal_config
from outrider_learning.training.distill import Student
from tests import tiny
from tests.architectures import ARCHITECTURES, MULTIMODAL, write_architecture, write_multimodal
from tests.engine.models.test_architectures import CONTEXT, errors_by_token, run_in_pieces
from tests.engine.rig import create_runner, oracle_logits
from tests.published_configs import CONFIGS, FULL

_USUAL = ("gpt-oss", "mixtral", "multimodal qwen3_5")


def write_mistral_with_layer_types(folder):
    return tiny.write_checkpoint(folder, "mistral", sliding_window=4, layer_types=["sliding_attention", FULL])


def write_untied_mistral3(folder):
    """As in published files, the output layer is stored although the wrapper's config ties it by default."""
    tensors = load_file(file := write_multimodal(folder, "mistral3") / "model.safetensors")
    embedding = next(value for key, value in tensors.items() if "embed_tokens" in key)
    save_file(tensors | {"language_model.lm_head.weight": embedding.flip(0)}, file, {"format": "pt"})
    return folder


def write_qwen3_vl_decoder(folder):
    config = json.loads((write_multimodal(folder, "qwen3_vl") / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    return folder


_WRITERS = {
    **{name: partial(write_architecture, name=name) for name in ARCHITECTURES},
    **{f"multimodal {kind}": partial(write_multimodal, model_type=kind) for kind in MULTIMODAL},
    "mistral with layer_types": write_mistral_with_layer_types,
    "untied mistral3": write_untied_mistral3,
    "qwen3_vl's decoder alone": write_qwen3_vl_decoder,
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in _USUAL else pytest.mark.full) for name in _WRITERS],
)
def test_a_student_computes_what_serves_and_its_saved_weights_serve(name, tmp_path, traffic, monkeypatch):
    monkeypatch.setattr(distill, "is_fast_at_bf16", lambda device: False)
    base, learned = Checkpoint(_WRITERS[name](tmp_path / "base")), tmp_path / "learned"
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


@pytest.mark.full
@pytest.mark.parametrize("name", CONFIGS)
def test_a_learned_version_of_a_published_model_has_its_architecture(name, tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    base = SimpleNamespace(folder=tmp_path, config=read_config(tmp_path))
    file.write_text(json.dumps(state_causal_config(base)))
    assert read_config(tmp_path) == base.config


def compute_served(runner, trace):
    sequence = SequenceInput(trace.tokens[:-1].tolist(), 0, range(32), len(trace.verdicts))
    return torch.tensor(runner.execute([sequence])[0])
