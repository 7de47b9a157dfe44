"""What published models and their fine-tunes have, and today's transformers does not write."""

import json
import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import StartupError
from outrider.config import EngineConfig
from outrider.kernels import select
from outrider.model_files.layout import choose_dtype, find_tensors
from outrider.models.checkpoint import Checkpoint
from outrider.models.config_reader import read_config
from tests import tiny
from tests.architectures import write_architecture
from tests.engine.models.test_architectures import CONTEXT, errors_by_token, run_in_pieces
from tests.engine.rig import create_runner, oracle_logits
from tests.fallback_models import write_model
from tests.published_configs import CONFIGS

# The vocabulary, the context, and how many layers keep each (KV heads, head width, window).
CACHES = {
    "gemma-2-9b": (256000, 8192, {(8, 256, 4096): 21, (8, 256, None): 21}),
    "gemma-3-1b": (262144, 32768, {(1, 256, 512): 22, (1, 256, None): 4}),
    "gemma-3-4b": (262208, 131072, {(4, 256, 1024): 29, (4, 256, None): 5}),
    "gemma-3-27b": (262208, 131072, {(16, 128, 1024): 52, (16, 128, None): 10}),
    "gemma-4-E2B": (262144, 131072, {(1, 256, 512): 12, (1, 512, None): 3}),
    "gemma-4-26B-A4B": (262144, 262144, {(8, 256, 1024): 25, (2, 512, None): 5}),
    "gemma-4-31B": (262144, 262144, {(16, 256, 1024): 50, (4, 512, None): 10}),
    "Phi-3-mini-4k": (32064, 4096, {(32, 96, 2047): 32}),
    "Phi-3-mini-128k, first release": (32064, 4096, {(32, 96, 262144): 32}),
    "phi-4": (100352, 16384, {(10, 128, None): 40}),
    "Phi-4-mini": (200064, 4096, {(8, 128, 262144): 32}),
    "Ministral-3-8B": (131072, 262144, {(8, 128, None): 34}),
    "Mistral-Small-3.1": (131072, 131072, {(8, 128, None): 40}),
    "Mixtral-8x7B": (32000, 32768, {(8, 128, None): 32}),
    "Qwen3-30B-A3B": (151936, 40960, {(4, 128, None): 48}),
    "Qwen3-VL-2B": (151936, 262144, {(8, 128, None): 28}),
    "Qwen3.6-27B": (248320, 262144, {(16, 48, 128, 128, 4): 48, (4, 256, None): 16}),  # DeltaNet's sizes come first
    "Qwen3.5-35B-A3B-FP8": (248320, 262144, {(16, 32, 128, 128, 4): 30, (2, 256, None): 10}),
    "gpt-oss-20b": (201088, 131072, {(8, 64, 128): 12, (8, 64, None): 12}),
}
_LONGROPE_SCALE = math.sqrt(1 + math.log(32) / math.log(4096))
# Of the last full-attention layer: 1 / attention_scale^2, the pairs that rotate, the first two frequencies' ratio
# as theta^(2 / width), RoPE's scale, and the number of experts and of chosen ones.
LAYERS = {
    "gemma-2-9b": (256, 128, 1e4 ** (2 / 256), 1, None),
    "gemma-3-1b": (256, 128, 1e6 ** (2 / 256), 1, None),
    "gemma-3-4b": (256, 128, 1e6 ** (2 / 256), 1, None),
    "gemma-3-27b": (168, 64, 1e6 ** (2 / 128), 1, None),
    "gemma-4-E2B": (1, 64, 1e6 ** (2 / 512), 1, None),
    "gemma-4-26B-A4B": (1, 64, 1e6 ** (2 / 512), 1, (128, 8)),
    "gemma-4-31B": (1, 64, 1e6 ** (2 / 512), 1, None),
    "Phi-3-mini-4k": (96, 48, 1e4 ** (2 / 96), 1, None),
    "Phi-3-mini-128k, first release": (96, 48, 1e4 ** (2 / 96), _LONGROPE_SCALE, None),
    "phi-4": (128, 64, 25e4 ** (2 / 128), 1, None),
    "Phi-4-mini": (128, 48, 1e4 ** (2 / 96), _LONGROPE_SCALE, None),
    "Ministral-3-8B": (128, 64, 1e6 ** (2 / 128), 1, None),
    "Mistral-Small-3.1": (128, 64, 1e9 ** (2 / 128), 1, None),
    "Mixtral-8x7B": (128, 64, 1e6 ** (2 / 128), 1, (8, 2)),
    "Qwen3-30B-A3B": (128, 64, 1e6 ** (2 / 128), 1, (128, 8)),
    "Qwen3-VL-2B": (128, 64, 5e6 ** (2 / 128), 1, None),
    "Qwen3.6-27B": (256, 32, 1e7 ** (2 / 64), 1, None),
    "Qwen3.5-35B-A3B-FP8": (256, 32, 1e7 ** (2 / 64), 1, (256, 8)),
    "gpt-oss-20b": (64, 32, 15e4 ** (2 / 64), 1 + 0.1 * math.log(32), (32, 4)),
}


def read(folder, content):
    (folder / "config.json").write_text(json.dumps(content))
    return read_config(folder)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_gives_its_models_architecture(name, tmp_path):
    config = read(tmp_path, CONFIGS[name])
    caches = Counter(tuple(vars(spec).values()) for spec in config.kv_cache)
    assert (config.vocab_size, config.max_positions, caches) == CACHES[name]
    layer = max(reversed(config.layers), key=lambda layer: layer.sliding_window or math.inf)
    frequencies, (*numbers, experts) = layer.rope.frequencies, LAYERS[name]
    found = layer.attention_scale**-2, sum(map(bool, frequencies)), frequencies[0] / frequencies[1], layer.rope.scale
    assert found == pytest.approx(numbers, rel=1e-5)
    assert (layer.moe and (layer.moe.num_experts, layer.moe.top_k)) == experts


def test_gemma_3_stretches_only_its_global_layers_rope(tmp_path):
    local, *_, last = read(tmp_path, CONFIGS["gemma-3-4b"]).layers[:6]
    assert (local.rope.frequencies[0], last.rope.frequencies[0]) == (1, 1 / 8)
    assert local.rope.frequencies[64] == pytest.approx(0.01)


def test_gpt_oss_may_count_its_experts_under_their_other_name(tmp_path):
    published = CONFIGS["gpt-oss-20b"]
    assert read(tmp_path, published | {"num_experts": 32}) == read(tmp_path, published)


def test_a_text_decoder_may_keep_its_wrappers_class_name(tmp_path):
    whole = CONFIGS["Qwen3.6-27B"]
    assert read(tmp_path, whole["text_config"] | {"architectures": whole["architectures"]}) == read(tmp_path, whole)


def test_a_text_decoder_with_its_wrappers_type_is_told_its_own(tmp_path):
    with pytest.raises(StartupError, match="model_type qwen3_5 in place of qwen3_5_text"):
        read(tmp_path, CONFIGS["Qwen3.6-27B"]["text_config"] | {"model_type": "qwen3_5"})


@pytest.mark.full
def test_a_granite_4_with_only_attention_runs_and_one_with_mamba_does_not(tmp_path):
    settings = {"layer_types": ["full_attention"] * 4, "position_embedding_type": "rope", "mamba_n_heads": 4}
    write_model(tmp_path, "granitemoehybrid", **settings, num_local_experts=0, num_experts_per_tok=0)
    tiny.edit_config(tmp_path, layer_types=["attention"] * 4)
    logits = run_in_pieces(create_runner(tmp_path, "torch"))[: len(CONTEXT)]
    assert errors_by_token(logits, oracle_logits(tmp_path, CONTEXT)).max() < 5e-5
    tiny.edit_config(tmp_path, layer_types=["attention", "mamba"] * 2)
    with pytest.raises(StartupError, match="layers of type mamba"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("text_config", "output_gate_type", "sigmoid"),
        ("text_config", "num_hidden_layers", 10**9),
        ("vision_config", "num_labels", 1 + (1 << 20)),
        ("vision_config", "depth", 10**9),
    ],
)
def test_a_nested_value_is_refused_by_name(part, name, value, tmp_path):
    whole = CONFIGS["Qwen3.6-27B"]
    with pytest.raises(StartupError, match=name):
        read(tmp_path, whole | {part: whole[part] | {name: value}})


def test_a_huge_number_of_heads_is_refused_before_anything_of_that_size_is_made(tmp_path):
    tiny.edit_config(write_architecture(tmp_path, "qwen3.5"), num_attention_heads=1 << 30, head_dim=1 << 16)
    with pytest.raises(StartupError, match=r"q_proj\.weight has shape"):
        create_runner(tmp_path, "torch", num_blocks=0)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", "model." + "language_model." * 3])
def test_a_fine_tunes_tensors_may_have_any_wrappers_prefix(prefix, target, tmp_path):
    stored = load_file(target / "model.safetensors")
    tensors = {key.replace("model.", prefix): value for key, value in stored.items()}
    save_file(tensors | {"model.language_model.visual.pos_embed.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((target / "config.json").read_text())
    found = Checkpoint(tmp_path).read_all()
    assert found.keys() == stored.keys()
    assert all(found[key].equal(stored[key]) for key in stored)


def test_a_wrapped_model_with_a_quantized_embedding_runs_in_its_norms_type(tmp_path):
    tensors = {"embed_tokens.weight_packed": torch.zeros(4, 4, dtype=torch.int32), "norm.weight": torch.ones(4).half()}
    save_file({f"model.language_model.{key}": value for key, value in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert choose_dtype(tmp_path, find_tensors(tmp_path)) == "F16"


@pytest.mark.parametrize(
    ("model_type", "stored", "has_bf16", "asked", "expected"),
    [
        ("llama", torch.float16, True, "auto", torch.float16),
        ("llama", torch.bfloat16, True, "auto", torch.bfloat16),
        ("llama", torch.bfloat16, False, "auto", torch.float16),
        ("gemma3_text", torch.float16, True, "auto", torch.bfloat16),
        ("gemma3_text", torch.bfloat16, False, "auto", torch.float32),
        ("gemma2", torch.float32, True, "auto", torch.float32),
        ("gemma3_text", torch.bfloat16, False, "float16", torch.float16),
    ],
)
def test_a_gpu_runs_gemma_in_float16_only_if_asked(model_type, stored, has_bf16, asked, expected, monkeypatch, caplog):
    monkeypatch.delenv("OUTRIDER_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(select, "is_fast_at_bf16", lambda device: has_bf16)
    monkeypatch.setattr(select, "TritonBackend", lambda device, dtype, *others: SimpleNamespace(dtype=dtype))
    assert select.choose_backend(EngineConfig(dtype=asked), stored, model_type=model_type).dtype == expected
    assert ("overflow" in caplog.text) == (asked == "float16")
