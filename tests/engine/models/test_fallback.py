"""Models without a family, which run through transformers' modules on our attention."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outrider import StartupError
from outrider.core.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint
from outrider.models.config_reader import read_config
from outrider.models.fallback.modules import find_model_class
from outrider.models.families.base import has_family
from outrider.runner.model_runner import LocalModelRunner
from tests import tiny
from tests.engine.models.test_architectures import CONTEXT, errors_by_token, run_each_path, run_in_pieces
from tests.engine.rig import (
    NATIVE,
    PROMPT,
    assert_same_reply,
    create_backend,
    create_engine,
    create_runner,
    oracle,
    oracle_logits,
    params,
    reply,
)
from tests.fallback_models import build_config, build_llava, build_model, write_model
from tests.heads import hidden_states, write_own_head

# Learned positions and a scale for each layer; experts, and a window that only the mask has; a scaled embedding and
# capped scores. Then: scaled logits; latent attention; sinks; biased logits; a renamed output layer; and OLMo.
_USUAL = ("gpt2", "qwen2_moe", "vaultgemma")
_FURTHER = ("cohere2", "deepseek_v3", "granite_swa", "phi", "gpt_neox", "stablelm", "olmo3", "olmoe")
unlike_types = pytest.mark.parametrize(
    "model_type", [*_USUAL, *(pytest.param(name, marks=pytest.mark.full) for name in _FURTHER)]
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda model_type: write_model(tmp_path_factory.mktemp(model_type), model_type))


def assert_matches(folder, model):
    @torch.no_grad()
    def compute(tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    assert errors_by_token(run_in_pieces(create_runner(folder, "torch")), run_each_path(compute)).max() < 5e-5


@unlike_types
def test_logits_match_transformers_past_a_window_and_in_a_tree(models, model_type):
    assert_matches(models(model_type), oracle(models(model_type)))


@unlike_types
@pytest.mark.parametrize("backend", NATIVE[:1])
def test_the_native_kernels_stay_close(models, model_type, backend):
    expected = run_each_path(lambda tokens: oracle_logits(models(model_type), tokens))
    # Rounding can send a few tokens to another expert.
    assert np.quantile(errors_by_token(run_in_pieces(create_runner(models(model_type), backend)), expected), 0.8) < 0.03


@pytest.mark.parametrize("backend", NATIVE[:1])
def test_a_long_pass_on_rounded_weights_stays_close(models, backend):
    tokens, folder = (CONTEXT * 7)[:300], models("qwen2_moe")
    sequences = [SequenceInput(tokens, 0, range(start, start + 20), len(tokens)) for start in (0, 20)]
    exact, rounded = (create_runner(folder, name).execute(sequences)[1] for name in (backend, f"{backend} int8"))
    errors = [np.median(errors_by_token(each, oracle_logits(folder, tokens))) for each in (exact, rounded)]
    assert errors[0] < errors[1] < 0.05


@unlike_types
def test_heads_get_the_models_own_states_and_matrices(models, model_type):
    checkpoint, model = Checkpoint(models(model_type)), oracle(models(model_type))
    runner = LocalModelRunner(checkpoint, create_backend("torch"), 4, 64, aux_layers=(0, 2, 4))
    runner.execute([SequenceInput([1, 2], 0, [0], 0), SequenceInput(CONTEXT, 0, [3, 1, 2], 1)])
    expected = hidden_states(checkpoint.folder, CONTEXT)
    states = runner.read_aux_states([3, 1, 2], range(len(CONTEXT)))
    for layer in (0, 2, 4):
        torch.testing.assert_close(states[layer].float(), expected[layer], atol=1e-4, rtol=0.01)

    assert checkpoint.dtype == torch.bfloat16
    assert runner.embedding.equal(model.get_input_embeddings().weight)
    assert runner.embedding.equal(checkpoint.read_embedding().float())
    output_layer = model.get_output_embeddings().weight * getattr(model.config, "logit_scale", 1)
    assert checkpoint.read_output_layer().float().equal(output_layer)
    assert "model.norm.weight" in checkpoint


def test_a_draft_model_and_a_head_change_no_reply_and_one_line_says_what_is_given_up(models, tmp_path, caplog):
    folder = models("vaultgemma")
    engine = create_engine(folder, ["eagle", folder], dtype="float32")
    assert [line for line in caplog.messages if "transformers" in line] == [engine.info.transformers_note]
    assert "the target (vaultgemma) and the draft (vaultgemma)" in engine.info.transformers_note
    assert "no tensor parallelism, LoRA or self drafter" in engine.info.transformers_note

    sampling = {"temperature": 1, "seed": 3, "max_tokens": 13}
    plain = reply(engine, speculation="off", **sampling)
    engine.swap_draft(engine.load_draft(write_own_head(tmp_path, "eagle", folder), "v1", lineage="eagle"))
    engine.swap_draft(engine.load_draft(folder, "v2", lineage="model"))
    for drafter in ("eagle", "model"):
        speculated = reply(engine, speculation={"drafter": drafter, "tree": [2, 1, 1]}, **sampling)
        assert_same_reply(engine, speculated, plain)
        assert speculated.speculation.drafted and speculated.usage.cached_tokens
    assert speculated.speculation.steps == 4


@pytest.mark.full
@pytest.mark.skipif(not NATIVE, reason="needs the native kernels")
def test_it_shares_the_native_back_end_with_models_that_have_a_family(models, target, tmp_path):
    engine = create_engine(target, models("gpt2"))
    assert "target" not in engine.info.transformers_note
    drafted = reply(engine, speculation={"drafter": "model", "length": 3})
    assert_same_reply(engine, drafted, reply(engine, speculation="off"))

    engine = create_engine(models("olmo3"), [write_own_head(tmp_path, "eagle", models("olmo3")), target])
    plain = engine.generate([PROMPT, CONTEXT], params(speculation="off"))
    for drafter in ("eagle", "model"):
        drafted = engine.generate([PROMPT, CONTEXT], params(speculation={"drafter": drafter, "tree": [2, 2]}))
        assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
        assert all(each.speculation.drafted for each in drafted)


@pytest.mark.full
def test_a_multimodal_model_serves_its_text_decoder_without_its_encoder(tmp_path):
    model = build_model(build_llava("olmo2"))
    assert_matches(tiny.save(model, tmp_path, torch.float32), model)
    assert (
        create_runner(tmp_path, "torch")._decoder._model.model.vision_tower.get_input_embeddings().weight.isnan().all()
    )


@pytest.mark.full
@pytest.mark.parametrize(
    "model_type", [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if not has_family({"model_type": name})]
)
def test_every_causal_model_of_transformers_matches_or_is_refused_by_name(model_type, tmp_path, record_property):
    (config := build_config(model_type)).save_pretrained(tmp_path)
    try:
        read_config(tmp_path)
    except StartupError as error:
        assert f"is a {config.model_type} model" in str(error) and "\n" not in str(error)
        record_property("refused", str(error))
        return
    with torch.device("meta"):
        if find_model_class(config)(config).num_parameters() > 2e7:
            pytest.skip("its nested configs keep their published sizes")
    model = build_model(config)
    assert_matches(tiny.save(model, tmp_path, torch.float32), model)
