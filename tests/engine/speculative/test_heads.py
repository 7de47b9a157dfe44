"""Heads on the target's hidden states, against transformers and a plain EAGLE-3."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider import StartupError
from outrider.models.config_reader import read_config
from outrider.outputs import join_outputs
from outrider.speculative.registry import DRAFTERS
from outrider.speculative.versions.export import rewrite_as_speculators
from tests.engine.rig import PROMPT, assert_same_reply, create_engine, params, record_drafts, reply, run_to_end
from tests.heads import eagle_logits, hidden_states, write_eagle, write_own_head

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


def test_features_are_the_hidden_states_after_trees_and_prefix_hits(deep_target):
    engine = create_engine(deep_target, [deep_target, "eagle", "mtp"])
    reply(engine)
    # The second choices lie between the accepted nodes, so each step moves slots.
    engine.add_request(PROMPT, params(speculation={"tree": [2, 2, 2]}), trace=True, features=True)
    [output] = map(join_outputs, run_to_end(engine).values())

    assert output.usage.cached_tokens and output.speculation.accepted > 12
    expected = hidden_states(deep_target, output.trace.tokens[:-1].tolist())
    assert list(output.trace.features.by_layer) == [2, 4, 5, 8]
    for layer, bits in output.trace.features.by_layer.items():
        errors = (torch.tensor(bits).view(torch.bfloat16) - expected[layer]).norm(dim=1) / expected[layer].norm(dim=1)
        assert errors.max() < 0.15 and errors.median() < 0.05


@pytest.mark.parametrize(
    ("layout", "fields", "aux_layers"),
    [
        ("original", {}, [2, 4, 5]),
        ("original", {"eagle_config": {AUX_LAYERS: [0, 2, 6], "use_aux_hidden_state": True}}, [1, 3, 7]),
        ("speculators", {AUX_LAYERS: [1, 6, 3], "norm_before_residual": True}, [1, 6, 3]),
    ],
)
def test_a_published_head_drafts_as_its_definition_says(tmp_path, deep_target, layout, fields, aux_layers):
    head = write_eagle(tmp_path, layout, **fields)
    engine = create_engine(deep_target, head)
    seen = record_drafts(engine, "eagle")
    output = reply(engine, max_tokens=8, speculation={"tree": [2, 2, 1]})

    assert_same_reply(engine, output, reply(engine, max_tokens=8, speculation="off"))
    assert len(seen) >= 4
    for tokens, tree in seen:
        for node, parent in enumerate(tree.parents):
            logits = eagle_logits(
                head, deep_target, tokens, tree.tokens_to(parent), aux_layers, layout == "speculators"
            )
            best = logits.log_softmax(0).topk(2).values[tree.children(parent).index(node)]
            assert float(logits.log_softmax(0)[tree.tokens[node]]) == pytest.approx(float(best), abs=0.25)
            assert np.log(tree.confidences[node]) == pytest.approx(float(best), abs=0.25)


def test_the_speculators_export_drafts_as_the_original_does(tmp_path, deep_target):
    drafted = []
    for convert in (False, True):
        head = write_eagle(tmp_path / str(convert), eagle_config={AUX_LAYERS: [0, 2, 6]})
        if convert:
            rewrite_as_speculators(head, "some/target")
        engine = create_engine(deep_target, head)
        drafted.append(record_drafts(engine, "eagle"))
        reply(engine, speculation={"length": 3})

    assert drafted[0] == drafted[1] != []
    assert (
        json.loads((head / "config.json").read_text())["speculators_config"]["verifier"]["name_or_path"]
        == "some/target"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layout": "speculators", "norm_before_fc": True}, "norm_before_fc"),
        ({"layout": "speculators", "fc_norm": True}, "fc_norm"),
        ({"norm_output": True}, "norm_output"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"layout": "speculators", "speculators_model_type": "dflash"}, "dflash"),
        ({"num_hidden_layers": 2}, "not one Llama layer"),
        ({"target_hidden_size": 128}, "hidden_size is 128"),
        ({"vocab_size": 300}, "vocab_size is 300"),
        ({AUX_LAYERS: [1, 2, 9]}, "has 8 layers"),
        ({"draft_vocab_size": "all"}, "draft_vocab_size"),
        ({"medusa_num_heads": 4}, "published Medusa"),
        ({"medusa_num_heads": 4, "outrider_head": 1}, "read one layer"),
        ({"norm_before_residual": "false"}, "true or false"),
        ({"head_dim": -16}, "head_dim"),
        ({"outrider_head": 2}, "later release"),
        ({"tensors": {"fc.bias": torch.zeros(64)}}, "fc.bias"),
        ({"tensors": {"fc.weight": torch.zeros(64, 128)}}, "fc.weight has shape"),
        ({"tensors": {"norm.weight": torch.full((64,), torch.nan)}}, "NaN"),
        ({"tensors": {"d2t": None}}, "no tensor d2t"),
        ({"tensors": {"d2t": torch.full((200,), 100)}}, "d2t must hold offsets"),
    ],
)
def test_a_head_that_cannot_be_run_is_refused_by_name(tmp_path, deep_target, options, cause):
    with pytest.raises(StartupError, match=cause):
        create_engine(deep_target, write_eagle(tmp_path, **options))


@pytest.mark.parametrize("drafter", ["eagle", "mtp", "medusa"])
def test_a_head_from_nothing_drafts_once_it_has_weights(tmp_path, target, drafter):
    engine, fixed = create_engine(target, drafter), {"drafter": drafter, "tree": [2, 2]}
    plain = reply(engine, speculation=fixed)
    assert plain.speculation.drafted == 0
    assert engine.stats()["controller"]["fallbacks"][drafter].keys() == {"unavailable"}

    engine.swap_draft(engine.load_draft(write_own_head(tmp_path, drafter, target), "v1"))
    drafted = reply(engine, speculation=fixed)
    assert (drafted.speculation.drafted > 60, drafted.speculation.draft_version) == (True, "v1")
    assert_same_reply(engine, drafted, plain)

    engine.swap_draft(engine.load_draft(None, "base"))
    assert reply(engine, speculation=fixed).speculation.drafted == 0


def test_two_drafts_of_one_kind_are_refused(tmp_path, deep_target):
    with pytest.raises(StartupError, match="second eagle drafter"):
        create_engine(deep_target, ["eagle", write_eagle(tmp_path)])


@pytest.mark.parametrize(("width", "num_heads"), [(576, 9), (896, 14), (3584, 28), (5120, 40)])
def test_a_head_can_be_designed_for_any_number_of_attention_heads(target, width, num_heads):
    config = read_config(target)
    layers = tuple(replace(layer, num_heads=num_heads) for layer in config.layers)
    head = DRAFTERS["eagle"].design_head(replace(config, hidden_size=width, layers=layers))

    assert num_heads / 4 < head.layer.num_heads <= num_heads / 2
