"""What vLLM needs of an exported head. Here the head must still mean what it did."""

import json

import pytest
import torch
from safetensors.torch import load_file

from outrider.models.config_reader import read_config
from outrider.models.head_layout import AUX_LAYERS_KEY
from outrider.speculative.heads.checkpoint import HeadCheckpoint
from outrider.speculative.heads.config import read_head_config
from outrider.speculative.versions.export import rewrite_as_original, rewrite_as_speculators
from tests import tiny
from tests.heads import WIDTH, eagle_logits, write_eagle, write_own_head

both_layouts = pytest.mark.parametrize("layout", ["original", "speculators"])


def export(folder, layout):
    """Returns the config as vLLM sees it, with the layer's fields at the top."""
    rewrite_as_original(folder) if layout == "original" else rewrite_as_speculators(folder, "some/target")
    config = json.loads((folder / "config.json").read_text())
    return config | config.get("transformer_layer_config", {})


@both_layouts
def test_a_heads_context_length_becomes_a_sliding_window_and_is_read_back(tmp_path, deep_target, layout):
    target = read_config(deep_target)
    head = read_head_config(write_own_head(tmp_path, "eagle", deep_target), target)
    for _ in range(2):  # an export may be another server's base, and be exported again
        config = export(tmp_path, layout)
        assert (config["sliding_window"], config["layer_types"]) == (head.model.max_positions, ["sliding_attention"])
        assert config["max_position_embeddings"] >= 131_072
        assert read_head_config(tmp_path, target) == head


def test_the_speculators_layout_spells_out_what_llamas_config_would_fill_in(tmp_path, deep_target):
    config = export(write_own_head(tmp_path, "eagle", deep_target), "speculators")
    assert (config["hidden_act"], config["norm_before_residual"]) == ("silu", False)
    assert config["rope_parameters"] == {"rope_type": "default", "rope_theta": 10_000}


@both_layouts
@pytest.mark.parametrize(
    ("fields", "layers"),
    [({AUX_LAYERS_KEY: [6, 1, 4, 3]}, [6, 1, 4, 3]), ({"eagle_config": {AUX_LAYERS_KEY: [2, 6, 0]}}, [3, 7, 1])],
)
def test_the_layers_are_listed_at_the_top_in_order_and_counted(tmp_path, deep_target, layout, fields, layers):
    fc = torch.randn(WIDTH, len(layers) * WIDTH).bfloat16()
    write_eagle(tmp_path, tensors={"fc.weight": fc}, **fields)
    expected = eagle_logits(tmp_path, deep_target, [1, 2, 3], [4], layers)
    config = export(tmp_path, layout)

    assert (config[AUX_LAYERS_KEY], config["num_aux_hidden_states"]) == (sorted(layers), len(layers))
    assert "eagle_config" not in config
    torch.testing.assert_close(eagle_logits(tmp_path, deep_target, [1, 2, 3], [4], sorted(layers)), expected)


@both_layouts
def test_a_head_with_the_whole_vocabulary_has_no_map_to_it(tmp_path, deep_target, layout):
    ids, rows = torch.randperm(tiny.VOCAB_SIZE), torch.randn(tiny.VOCAB_SIZE, WIDTH).bfloat16()
    tensors = {"lm_head.weight": rows[ids], "d2t": ids - torch.arange(len(ids))}
    export(write_eagle(tmp_path, tensors=tensors, draft_vocab_size=len(ids)), layout)

    assert not {"d2t", "t2d"} & load_file(tmp_path / "model.safetensors").keys()
    head = HeadCheckpoint(tmp_path, read_config(deep_target))
    assert head.read("lm_head.weight", *rows.shape).equal(rows[head.read_vocabulary()])


def test_a_published_speculator_becomes_an_original_head(tmp_path, deep_target):
    target, for_training = read_config(deep_target), {"verifier_lm_head.weight": torch.zeros(2, WIDTH)}
    write_eagle(tmp_path, "speculators", tensors=for_training, target_hidden_size=None, norm_before_residual=True)
    head = read_head_config(tmp_path, target)
    config = export(tmp_path, "original")

    assert not {"speculators_model_type", "target_hidden_size", "sliding_window"} & config.keys()
    assert load_file(tmp_path / "model.safetensors").keys() == {*head.shapes(), "d2t", "t2d", "embed_tokens.weight"}
    assert read_head_config(tmp_path, target) == head
