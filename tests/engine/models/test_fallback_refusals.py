"""What transformers' modules cannot run on paged attention is refused in one line, and as early as it can be."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import masking_utils
from transformers.models.olmo2 import modeling_olmo2

from outrider import Engine, StartupError
from outrider.kernels.reference.kernels import TorchKernels
from outrider.models import hub
from outrider.models.config_reader import read_config
from tests import tiny
from tests.engine.rig import create_runner
from tests.fallback_models import build_config, write_model
from tests.mock_hub import NAME

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 64}
_LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def assert_refused(named, function, *arguments, **options):
    with pytest.raises(StartupError, match=named) as refusal:
        function(*arguments, **options)
    assert "\n" not in str(refusal.value)


def publish(remote, folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_text("never read")
    remote.push(folder)


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("own\ncode", {"auto_map": {"AutoConfig": "code.Config"}}, "is a own code model, which needs its own code"),
        ("olmo2", {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}, "quantized weights"),
        ("olmo3", {"layer_types": ["linear_attention"]}, "layers of type linear_attention"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("llama4_text", {"attention_chunk_size": 8192}, "chunked attention"),
        ("gpt2", {"n_layer": 10**12}, "more than 4096 of n_layer"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        ("bloom", {}, "is a bloom model with attention code of its own"),
        full("gpt2", {"n_positions": 1 << 30}, "the shape"),
        full("gpt2", {"n_head": 7}, "cannot run here .* divisible"),
        full("bert", {}, "attention to later tokens"),
        full("roberta", {"is_decoder": True}, "number its tokens"),
        full("t5", {}, "an encoder beside its decoder"),
        full("vit", {}, "not a causal language model"),
        full("jamba", {}, "layers of type linear_attention"),
        full("doge", {"num_experts": 4, "num_experts_per_tok": 2}, "a bias or a mask of its own"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(remote, tmp_path, model_type, changes, named):
    publish(remote, tmp_path, {"model_type": model_type, **changes})
    assert_refused(named, hub.fetch_model, NAME)
    assert "model.safetensors" not in remote.downloads


def test_a_model_that_can_run_is_downloaded_unless_it_lacks_a_wanted_feature(remote, tmp_path):
    publish(remote, tmp_path, build_config("olmo2").to_dict())
    assert_refused("olmo2 model.* without tensor parallelism", Engine, NAME, ranks=SimpleNamespace(size=2))
    assert_refused("without LoRA", Engine, NAME, lora_modules={"tuned": tmp_path})
    assert_refused("without .*deterministic", Engine, NAME, deterministic=True)
    assert_refused("without the self drafter", Engine, NAME, "self")
    assert "model.safetensors" not in remote.downloads
    assert (hub.fetch_model(NAME) / "model.safetensors").is_file()


@pytest.mark.full
def test_a_model_on_disk_is_found_without_torch(tmp_path):
    code = "import sys; from outrider.models.hub import fetch_model; fetch_model(sys.argv[1])"
    code += "; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code, write_model(tmp_path, "olmo2")], check=True)


@pytest.mark.parametrize(("rope", "context"), [(_LONGROPE, 64), full(_YARN, 2048)])
def test_the_context_ends_where_rope_starts_to_depend_on_the_length(tmp_path, rope, context):
    build_config("olmo2", rope_parameters=rope).save_pretrained(tmp_path)
    assert read_config(tmp_path).max_positions == context


def use_chunks(monkeypatch):
    def create_mask(config, **options):
        config.attention_chunk_size = 100  # far more than the tokens that are traced
        return masking_utils.create_chunked_causal_mask(config, **options)

    monkeypatch.setattr(modeling_olmo2, "create_causal_mask", create_mask)


def look_at_the_row_before(monkeypatch):
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: x + 0.1 * x.roll(1, 1))


def scale_by_the_length(monkeypatch):
    forward = modeling_olmo2.Olmo2RotaryEmbedding.forward

    def stretch(self, x, position_ids):
        return forward(self, x, position_ids / (2 if position_ids.max() > 300 else 1))

    monkeypatch.setattr(modeling_olmo2.Olmo2RotaryEmbedding, "forward", stretch)


@pytest.mark.parametrize(
    ("change", "named"),
    [(use_chunks, "chunked"), (look_at_the_row_before, "mix or number"), (scale_by_the_length, "mix or number")],
)
def test_what_no_config_states_is_found_by_tracing(tmp_path, monkeypatch, change, named):
    build_config("olmo2").save_pretrained(tmp_path)
    change(monkeypatch)
    assert_refused(named, read_config, tmp_path)


def test_logits_that_differ_from_the_models_own_stop_the_start(tmp_path, monkeypatch):
    attention = TorchKernels.attention
    monkeypatch.setattr(TorchKernels, "attention", lambda *arguments: attention(*arguments).roll(1, 0))
    assert_refused("logits differ by", create_runner, write_model(tmp_path, "olmo2"), "torch")


@pytest.mark.parametrize(
    ("key", "tensor", "named"),
    [
        ("model.layers.1.self_attn.q_norm.weight", None, "has no tensor model.layers.1.self_attn.q_norm.weight"),
        ("model.layers.1.mlp.bias", torch.zeros(3), "has the tensor model.layers.1.mlp.bias, which"),
        full("model.layers.1.mlp.experts.3.up_proj.weight", None, "an expert's is missing"),
        full("model.layers.1.mlp.experts.3.down_proj.weight", None, r"down_proj has shape \(3, 64, 96\)"),
        full("model.norm.weight", torch.zeros(3), r"model.norm.weight has shape \(3,\)"),
        full("model.norm.weight", torch.zeros(64, dtype=torch.int8), "stored as I8"),
        full("model.norm.weight", torch.full([64], torch.nan), "not finite"),
    ],
)
def test_a_missing_unread_or_damaged_tensor_is_named(tmp_path, key, tensor, named):
    file = write_model(tmp_path, "olmoe", num_hidden_layers=2) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items() if name != key}
    save_file(tensors | ({} if tensor is None else {key: tensor}), file)
    assert_refused(named, create_runner, tmp_path, "torch")


@pytest.mark.full
def test_a_config_cannot_ask_for_code_from_elsewhere(tmp_path):
    (write_model(tmp_path, "olmo2") / "code.py").write_text("raise SystemExit")
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    tiny.edit_config(tmp_path, auto_map=classes, attn_implementation="some/kernel", output_attentions=False)
    assert type(create_runner(tmp_path, "torch")._decoder._model) is modeling_olmo2.Olmo2ForCausalLM
