"""What an export says about vLLM."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from outrider.models.head_layout import AUX_LAYERS_KEY
from outrider_services.tools.admin_client.vllm_option import describe_for_vllm
from tests import tiny
from tests.gguf_files import write_gguf
from tests.heads import write_eagle, write_own_head

TARGET = {"vocab_size": tiny.VOCAB_SIZE, "num_layers": 8, "max_model_len": 512}


def parse(text):
    """Returns the speculative config, the other options, and the lines of advice."""
    line, *advice = text.splitlines()
    flag, config, *others = shlex.split(line.removeprefix("For vLLM: "))
    assert flag == "--speculative-config"
    return json.loads(config), others, advice


@pytest.fixture
def model(tmp_path_factory, target):
    return shutil.copytree(target, tmp_path_factory.mktemp("export") / 'it\'s a "$draft"')


def test_a_models_option_survives_the_shell_and_another_working_directory(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    expected = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 3}
    assert parse(describe_for_vllm(Path(model.name), TARGET)) == (expected, [], [])


def test_a_model_that_differs_from_its_target_gets_an_option_or_a_warning(model):
    config, _, [advice] = parse(describe_for_vllm(model, TARGET | {"vocab_size": 320, "max_model_len": 513}))
    assert config["use_heterogeneous_vocab"] and "past 512 tokens" in advice
    assert "not checked" in describe_for_vllm(model, None)
    assert "Move the folder" in describe_for_vllm(model.rename(model.with_name("Eagle-replacement")), TARGET)


def test_a_grown_head_drafts_at_any_length_in_one_cache(tmp_path, deep_target):
    text = describe_for_vllm(write_own_head(tmp_path, "eagle", deep_target), TARGET | {"max_model_len": 32_768})
    config, others, advice = parse(text)
    assert (config["method"], others, advice) == ("eagle3", ["--disable-hybrid-kv-cache-manager"], [])


@pytest.mark.parametrize("drafter", ["mtp", "medusa"])
def test_other_heads_get_no_option(tmp_path, deep_target, drafter):
    text = describe_for_vllm(write_own_head(tmp_path, drafter, deep_target), TARGET)
    assert text.startswith(f"vLLM cannot run this draft: its {drafter} method")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({AUX_LAYERS_KEY: [2, 3, 3]}, "twice"),
        ({AUX_LAYERS_KEY: [2, 4, 8]}, "after its norm"),
        ({"model_type": "mistral"}, "not of the type llama"),
    ],
)
def test_a_head_that_vllm_would_compute_differently_gets_no_option(tmp_path, fields, cause):
    text = describe_for_vllm(write_eagle(tmp_path, **fields), TARGET)
    assert text.startswith("vLLM cannot run") and cause in text


def test_a_gguf_base_gets_no_option(tmp_path, target):
    write_gguf(target, tmp_path / "draft.gguf", ("Q8_0",))
    assert "cannot run this draft: it is a GGUF file" in describe_for_vllm(tmp_path, TARGET)
