"""Ollama's spelling of a file gives the same model. What a family cannot run is refused by name."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from outrider.model_files.gguf.model import open_gguf
from outrider.models.checkpoint import Checkpoint
from tests.engine.models.test_gguf_damage import ONES, assert_refused
from tests.gguf_files import write

ENCODERS = {"v.blk.0.attn_q.weight": ONES, "mm.input_projection.weight": ONES}
# The parts of names that differ, the keys that differ, and the tensors that only Ollama's file has.
OLLAMA = {
    "gpt-oss": (
        {"gpt-oss.": "gptoss.", "attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
        {"general.architecture": "gptoss", "gptoss.expert_feed_forward_length": ...}
        | {"gptoss.rope.scaling.type": ..., "gptoss.rope.scaling.yarn_truncate": ...},
        {},
    ),
    "gemma3": (
        {"rope.freq_base_swa": "rope.local.freq_base", "rope.freq_base": "rope.global.freq_base"},
        {"gemma3.attention.layer_norm_rms_epsilon": ..., "gemma3.final_logit_softcapping": 30.0},
        ENCODERS,
    ),
    "gemma4-moe": ({"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}, ENCODERS | {"a.conv.weight": ONES}),
    "ministral3": (
        {"attention.temperature_scale": "rope.scaling_beta", "yarn_log_multiplier": "mscale_all_dim"},
        {"mistral3.rope.scaling.mscale": 1.0},
        ENCODERS,
    ),
    "qwen3.5-moe": (
        {"ssm_dt.bias": "ssm_dt"},
        {"qwen35moe.attention.head_count_kv": [0, 2, 0, 2], "qwen35moe.ssm.v_head_reordered": True},
        ENCODERS | {"mtp.fc.weight": ONES},
    ),
}


def respell(entries, parts):
    for old, new in parts.items():
        entries = {name.replace(old, new): value for name, value in entries.items()}
    return entries


@pytest.mark.parametrize("case", OLLAMA)
def test_ollamas_file_is_the_same_model(tmp_path, converted, content, case):
    parts, changes, extra = OLLAMA[case]
    metadata, tensors = (respell(each, parts) for each in content(case))
    ours, theirs = (
        Checkpoint(write(tmp_path / "sha256-0", metadata | changes, tensors | extra)),
        Checkpoint(converted(case)),
    )
    assert ours.config == theirs.config
    torch.testing.assert_close(ours.read_all(), theirs.read_all(), rtol=0, atol=0)


def test_ollamas_larger_gemma_3_gets_its_rope_scaling_and_loses_its_image_token(tmp_path, content):
    metadata, tensors = content("gemma3")
    changes = {"gemma3.mm.tokens_per_image": 256, "gemma3.context_length": 131072}
    changes |= {"gemma3.rope.scaling.type": ..., "gemma3.rope.scaling.factor": ...}
    for key, value in {"tokens": "<image_soft_token>", "token_type": 3, "scores": 0.0}.items():
        changes[f"tokenizer.ggml.{key}"] = [*metadata[f"tokenizer.ggml.{key}"], value]
    model = open_gguf(write(tmp_path / "model.gguf", metadata | changes, tensors))
    assert model.config["rope_parameters"]["full_attention"] == {"rope_type": "linear", "rope_theta": 1e6, "factor": 8}
    assert list(model.vocabulary.build_tokenizer()["model"]["vocab"]) == metadata["tokenizer.ggml.tokens"]


def test_without_a_list_of_recurrent_layers_every_nth_attends(tmp_path, converted, content):
    changes = {"qwen35.attention.recurrent_layers": ..., "qwen35.full_attention_interval": 2}
    path = write(tmp_path / "model.gguf", content("qwen3.5")[0] | changes, content("qwen3.5")[1])
    assert open_gguf(path).config == open_gguf(converted("qwen3.5")).config


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        (
            "mixtral",
            {"llama.expert_count": 5},
            "ffn_gate_inp.weight has shape (4, 64), but its metadata implies (5, 64)",
        ),
        ("mixtral", {"llama.expert_used_count": 5}, "expert_used_count must be above 0 and at most 4"),
        ("mixtral", {"llama.expert_gating_func": 2}, "uses llama.expert_gating_func = 2"),
        ("qwen3-moe", {"qwen3moe.expert_weights_norm": False}, "uses qwen3moe.expert_weights_norm = False"),
        ("qwen3-moe", {"qwen3moe.expert_weights_scale": 2.5}, "uses qwen3moe.expert_weights_scale = 2.5"),
        ("ministral3", {"mistral3.expert_count": 8}, "uses mistral3.expert_count = 8"),
        ("gpt-oss", {"gpt-oss.rope.freq_base_swa": 5.0}, "uses gpt-oss.rope.freq_base_swa = 5.0"),
        ("gemma3", {"gemma3.attn_logit_softcapping": 50.0}, "uses gemma3.attn_logit_softcapping = 50.0"),
        ("gemma3", {"gemma3.hidden_activation": "relu"}, "uses gemma3.hidden_activation = 'relu'"),
        ("gemma4-moe", {"gemma4.rope.dimension_count_swa": 12}, "uses gemma4.rope.dimension_count_swa = 12"),
        ("gemma4-moe", {"gemma4.attention.sliding_window_pattern": [True] * 3}, "a sliding window in the last layer"),
        ("gemma4-moe", {"gemma4.attention.head_count_kv": [2, 1, 1]}, "head_count_kv that differs between layers"),
        ("qwen3.5", {"qwen35.ssm.v_head_reordered": False}, "uses qwen35.ssm.v_head_reordered = False"),
        ("qwen3.5", {"qwen35.ssm.group_count": 4}, "group_count must divide ssm.time_step_rank"),
        ("qwen3.5", {"prism.hadamard.version": 1}, "uses weights in a Hadamard basis"),
    ],
)
def test_metadata_is_refused_by_name(tmp_path, content, case, changes, cause):
    assert_refused(write(tmp_path / "model.gguf", content(case)[0] | changes, content(case)[1]), cause)


def ones(*shape):
    return np.ones(shape, np.float32), Type.F32


@pytest.mark.parametrize(
    ("case", "name", "tensor", "cause"),
    [
        ("granite-moe", "blk.1.ffn_up_exps.weight", ..., "has no tensor blk.1.ffn_up_exps.weight"),
        ("granite-moe", "blk.1.ffn_up_exps.weight", ones(7, 96, 64), "has shape (7, 96, 64), but its metadata implies"),
        ("granite-moe", "blk.1.ffn_up_shexp.weight", ONES, "'blk.1.ffn_up_shexp.weight', which its architecture"),
        ("gpt-oss", "blk.0.ffn_down_exps.bias", ..., "has no tensor blk.0.ffn_down_exps.bias"),
        ("gemma4-moe", "blk.2.ffn_gate_up_exps.weight", ones(6, 62, 64), "but its metadata implies (6, 64, 64)"),
        ("gemma4-moe", "rope_freqs.weight", (np.full(24, 2, np.float32), Type.F32), "other than that of proportional"),
        ("phi4-mini", "rope_factors_long.weight", ..., "has no tensor rope_factors_long.weight"),
        ("qwen3.5", "blk.0.ssm_a", ones(6), "blk.0.ssm_a holds a value that is not negative"),
    ],
)
def test_a_tensor_is_refused_by_name(tmp_path, content, case, name, tensor, cause):
    path = write(tmp_path / "model.gguf", content(case)[0], content(case)[1] | {name: tensor})
    assert_refused(path, cause, lambda path: Checkpoint(path).read_all())
