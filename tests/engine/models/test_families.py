"""A checkpoint is computed as transformers computes it, or refused by the name of what would be left out."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from outrider import StartupError
from outrider.models.checkpoint import Checkpoint
from outrider.models.config_reader import unread_fields
from outrider.models.families.base import registered_families
from tests import tiny
from tests.engine.rig import assert_same_reply, create_engine, oracle_logits, reply
from tests.heads import hidden_states

every_family = pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])


def add_tensors(folder, *names):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {name: torch.ones(16) for name in names}, path)


@pytest.mark.parametrize("model_type", registered_families())
def test_an_adapter_reads_every_field_that_transformers_declares_for_its_family(model_type):
    assert unread_fields(CONFIG_MAPPING[model_type], registered_families()[model_type]) == {}


def test_a_declared_field_that_an_adapter_does_not_read_is_refused_unless_it_has_its_default(tmp_path, monkeypatch):
    monkeypatch.setattr(registered_families()["llama"], "config_fields", ("attention_bias",))
    Checkpoint(tiny.write_checkpoint(tmp_path / "plain"))
    with pytest.raises(StartupError, match="uses mlp_bias in a llama model"):
        Checkpoint(tiny.write_checkpoint(tmp_path / "biased", mlp_bias=True))


@every_family
@pytest.mark.parametrize(
    "name",
    [
        "v_head.weight",
        "model.layers.0.mlp.up_proj.bias",
        "model.layers.1.self_attn.sinks",
        "model.layers.0.post_feedforward_layernorm.weight",
        "model.layers.2.input_layernorm.weight",
        "layers.0.self_attn.k_scale",
        "lm_head.bias",
    ],
)
@pytest.mark.matrix
def test_a_tensor_that_nothing_reads_is_refused_by_its_stored_name(tmp_path, family, name):
    add_tensors(tiny.write_checkpoint(tmp_path, family), name)
    with pytest.raises(StartupError, match=rf"has the tensor {name}, which its config\.json has no use for"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3", {"model_type": "llama"}, r"layers\.0\.self_attn\.k_norm\.weight and 3 more"),
        ("qwen2", {"model_type": "llama"}, r"layers\.0\.self_attn\.k_proj\.bias and 5 more"),
        ("llama", {"num_hidden_layers": 1}, r"layers\.1\.input_layernorm\.weight and 8 more"),
    ],
)
def test_weights_under_the_config_of_a_simpler_model_are_refused(tmp_path, family, changes, named):
    tiny.edit_config(tiny.write_checkpoint(tmp_path, family), **changes)
    with pytest.raises(StartupError, match=named):
        Checkpoint(tmp_path)


@every_family
def test_old_buffers_and_vision_towers_are_ignored(tmp_path, family):
    expected = set(Checkpoint(tiny.write_checkpoint(tmp_path, family)))
    buffers = "model.layers.1.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq", "model.position_ids"
    add_tensors(tmp_path, *buffers, "model.vision_tower.encoder.weight", "multi_modal_projector.linear_1.bias")
    assert set(Checkpoint(tmp_path)) == expected


@every_family
@pytest.mark.parametrize(
    "changes",
    [
        {"residual_multiplier": 0.22},
        {"attention_multiplier": 1.0},
        {"logits_scaling": 8},
        {"final_logit_softcapping": 30.0},
        {"no_rope_layers": [1, 0]},
        {"num_local_experts": 8},
        {"rope_interleaved": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
@pytest.mark.matrix
def test_another_familys_field_that_changes_the_maths_is_refused_by_name(tmp_path, family, changes):
    tiny.edit_config(tiny.write_checkpoint(tmp_path, family), **changes)
    with pytest.raises(StartupError, match=f"uses {next(iter(changes))} in a {family} model"):
        Checkpoint(tmp_path)


@every_family
def test_fields_that_change_nothing_load(tmp_path, family):
    expected = Checkpoint(tiny.write_checkpoint(tmp_path, family)).config
    published = {
        "_name_or_path": "somewhere/else",
        "is_llama_config": True,
        "pretraining_tp": 2,
        "rope_interleaved": False,
        "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
        "unsloth_fixed": True,
        "use_mrope": False,
        "attention_dropout": 0.1,
    }
    neutral = {"residual_multiplier": 1.0, "final_logit_softcapping": None, "num_local_experts": 1}
    neutral |= {"num_experts": 0, "no_rope_layers": [], "use_qk_norm": family == "qwen3"}
    tiny.edit_config(tmp_path, **published, **neutral)
    assert Checkpoint(tmp_path).config == expected


@pytest.mark.parametrize(
    ("family", "settings", "changes"),
    [
        ("granite", tiny.GRANITE, {"logits_scaling": 0}),
        ("granite", tiny.GRANITE, {"attention_multiplier": -1.0}),
        ("granite", tiny.GRANITE, {"residual_multiplier": float("nan")}),
        ("granite", tiny.GRANITE, {"embedding_multiplier": "12"}),
        ("granite", tiny.GRANITE, {"no_rope_layers": [1, 0]}),
        ("smollm3", tiny.SMOLLM3, {"no_rope_layers": [1]}),
        ("smollm3", tiny.SMOLLM3, {"logits_scaling": 2}),
    ],
)
def test_a_value_that_an_adapter_cannot_use_is_refused_by_name(tmp_path, family, settings, changes):
    tiny.edit_config(tiny.write_checkpoint(tmp_path, family, **settings), **changes)
    with pytest.raises(StartupError, match=next(iter(changes))):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(("family", "settings"), [("granite", tiny.GRANITE), ("smollm3", tiny.SMOLLM3)])
def test_speculation_changes_no_reply_and_a_model_is_its_own_perfect_draft(tmp_path, family, settings):
    folder = tiny.write_checkpoint(tmp_path, family, **settings)
    engine = create_engine(folder, [folder, "self"])
    plain = reply(engine, speculation="off", temperature=1, seed=3)
    for drafter in ("self", "model"):
        speculated = reply(engine, speculation={"drafter": drafter, "tree": [2, 1, 1]}, temperature=1, seed=3)
        assert_same_reply(engine, speculated, plain)
    assert speculated.speculation.steps == 7


def test_the_output_layer_that_a_head_starts_from_has_the_models_multiplier(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "granite", **tiny.GRANITE)
    tokens = list(range(9))
    logits = hidden_states(folder, tokens)[-1] @ Checkpoint(folder).read_output_layer().float().T
    np.testing.assert_allclose(logits, oracle_logits(folder, tokens), atol=0.02)
