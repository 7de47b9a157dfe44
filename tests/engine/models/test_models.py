"""Every family and variant, on every back end, against transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import Engine, StartupError
from outrider.core.batch import SequenceInput
from tests import tiny
from tests.engine.emulation.builds import every_build
from tests.engine.rig import NATIVE, create_runner, oracle_logits


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **values}}


QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd-sizes": ("llama", {"hidden_size": 36, "intermediate_size": 301, "head_dim": 10}),
    "llama-wide-heads": ("llama", {"num_key_value_heads": 4, "head_dim": 80}),
    "llama-linear": ("llama", rope("linear")),
    "llama-dynamic": ("llama", rope("dynamic")),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen2-yarn": ("qwen2", rope("yarn", original_max_position_embeddings=128)),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
    "qwen3-window-bias": ("qwen3", QWEN_WINDOW | {"attention_bias": True}),
    "granite": ("granite", tiny.GRANITE),
    "granite-biases-tied": (
        "granite",
        tiny.GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "smollm3": ("smollm3", tiny.SMOLLM3),
    "smollm3-window": (
        "smollm3",
        tiny.SMOLLM3 | {"use_sliding_window": True, "sliding_window": 9, "no_rope_layers": [0, 1, 1, 0]},
    ),
}
TOKENS = np.random.default_rng(0).integers(tiny.VOCAB_SIZE, size=70).tolist()
BLOCKS = [7, 70, 2, 33, 40]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_logits(runner):
    chunks = [(0, 37), (37, 69), (69, 70)]
    return np.concatenate([runner.execute([SequenceInput(TOKENS[a:b], a, BLOCKS, b - a)])[0].copy() for a, b in chunks])


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["torch", *every_build()])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, backend, tmp_path):
    family, overrides = VARIANTS[variant]
    folder = tiny.write_checkpoint(tmp_path, family, **overrides)
    error = relative_error(compute_logits(create_runner(folder, backend)), oracle_logits(folder, TOKENS))
    assert error < (1e-5 if backend == "torch" else 0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_on_torch(target, dtype):
    logits = compute_logits(create_runner(target, "torch", dtype))
    assert relative_error(logits, oracle_logits(target, TOKENS)) < 0.03


@pytest.mark.parametrize("backend", NATIVE)
def test_int8_weights_stay_close(target, backend):
    logits = compute_logits(create_runner(target, f"{backend} int8"))
    assert 0 < relative_error(logits, compute_logits(create_runner(target, backend))) < 0.04


def test_sharded_checkpoint(target, tmp_path):
    folder = tiny.save(tiny.build_model(), tmp_path, max_shard_size="40KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    logits = compute_logits(create_runner(folder, "torch"))
    np.testing.assert_array_equal(logits, compute_logits(create_runner(target, "torch")))
    shards[1].unlink()
    with pytest.raises(StartupError, match=shards[1].name):
        Engine(folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}),
        ("llama", {"tie_word_embeddings": True}),
    ],
    ids=["mistral with layer types", "tied, yet with its own output layer"],
)
def test_odd_config_is_read_as_transformers_reads_it(tmp_path, family, changes):
    tiny.edit_config(tiny.write_checkpoint(tmp_path, family), **changes)
    assert relative_error(compute_logits(create_runner(tmp_path, "torch")), oracle_logits(tmp_path, TOKENS)) < 1e-5


def test_older_spelling_of_rope(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, **rope("linear"))
    expected = compute_logits(create_runner(folder, "torch"))
    tiny.edit_config(folder, rope_parameters=None, rope_theta=500.0, rope_scaling={"type": "linear", "factor": 4.0})
    np.testing.assert_array_equal(compute_logits(create_runner(folder, "torch")), expected)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba2"}, "mamba2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (rope("mrope"), "mrope"),
        (rope("longrope", short_factor=[1.0] * 3, long_factor=[2.0] * 8), "longrope"),
        (rope("linear", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"intermediate_size": 128}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, "rope_theta"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_unsupported_config_is_refused_by_name(tmp_path, changes, named):
    tiny.edit_config(tiny.write_checkpoint(tmp_path), **changes)
    with pytest.raises(StartupError, match=named) as refusal:
        Engine(tmp_path)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_damaged_file_is_named(tmp_path, name, damage):
    path = tiny.write_checkpoint(tmp_path) / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(StartupError, match=path.stem):
        Engine(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    path = tiny.write_checkpoint(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, path)
    with pytest.raises(StartupError, match="stored as I8"):
        Engine(tmp_path)
