"""PEFT's format: what an adapter's files may say, and what stops the start."""

import shutil
from unittest import mock

import pytest
import torch

from outrider import Engine, StartupError
from outrider.kernels.backend import Backend
from outrider.models.checkpoint import Checkpoint
from outrider.models.lora.adapter import open_adapters
from outrider.models.lora.hub import fetch_adapter
from tests import tiny
from tests.adapters import CONFIG, PREFIX, WEIGHTS, edit_adapter, write_adapter
from tests.engine.models.test_lora import MIXED, adapted_runner, errors_by_token
from tests.engine.rig import PROMPT, oracle_logits
from tests.mock_hub import NAME

QUERY = f"{PREFIX}model.layers.1.self_attn.q_proj"


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters["sql"], tmp_path / "adapter", ignore=shutil.ignore_patterns("merged"))


def open_one(folder, base):
    return open_adapters({"sql": folder}, Checkpoint(base))[0]


def adding(name, *shape, value=0.0):
    return lambda tensors: tensors | {name: torch.full(shape, value)}


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def test_patterns_rslora_and_chosen_layers(target, tmp_path):
    """The first pattern that matches wins, and a pattern matches whole parts of a name."""
    options = {
        "use_rslora": True,
        "rank_pattern": {"proj": 2, r"^model.layers.0.mlp.up_proj": 16, "(up|v)_proj": 9},
        "alpha_pattern": {"self_attn.v_proj": 1.5},
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "layers_to_transform": 0,
    }
    scales = {"up_proj": (16, 8 / 4), "v_proj": (9, 1.5 / 3), "q_proj": (4, 8 / 2)}
    adapter = write_adapter(tmp_path, target, r".*\.0\..*\.(q|v|up)_proj", scales=scales, **options)
    [logits] = adapted_runner(target, {"a": adapter}, "torch").execute(MIXED[:1])
    assert errors_by_token(logits, oracle_logits(adapter / "merged", PROMPT)[-len(logits) :]).max() < 5e-5


@pytest.mark.parametrize(
    "change",
    [
        renaming(PREFIX, ""),
        renaming(".weight", ".default.weight"),
        renaming(f"{PREFIX}model.", f"{PREFIX}language_model.model."),
        renaming(f"{PREFIX}model.", f"{PREFIX}model.language_model."),
        renaming(".mlp.", "._checkpoint_wrapped_module.mlp."),
        adding(f"{PREFIX}model.vision_tower.layers.7.q_proj.lora_A.weight", 4, 16),
    ],
)
def test_other_trainers_names_and_options_give_the_same_adapter(change, folder, target):
    digest = open_one(folder, target).digest
    older = {"enable_lora": None, "merge_weights": False, "fan_in_fan_out": False, "bias": "none", "loftq_config": {}}
    newer = {"auto_mapping": {"unsloth_fixed": True}, "qalora_group_size": 16, "use_dora": False, "later": None}
    assert (
        open_one(edit_adapter(folder, change, init_lora_weights="gaussian", **older, **newer), target).digest == digest
    )


def test_a_saved_output_layer_must_be_the_models_own(folder, target):
    name, weight = f"{PREFIX}lm_head.base_layer.weight", Checkpoint(target).read_output_layer().float()
    assert "lm_head" in open_one(edit_adapter(folder, lambda tensors: tensors | {name: weight}), target).modules
    weight[7] *= 1.1
    with pytest.raises(StartupError, match=r"lm_head\.base_layer\.weight differs from that of"):
        open_one(edit_adapter(folder, lambda tensors: tensors | {name: weight}), target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is not supported"),
        ({"lora_bias": True}, "lora_bias is not supported"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters is not supported"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens is not supported"),
        ({"from_next_year\n": 1}, r"from_next_year\\n is not supported"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is 'pissa_niter_4'"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 0}, "r must be an integer"),
        ({"r": 8}, "gives it the rank 8"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern has a regular expression"),
        ({"alpha_pattern": {"q_proj": "8"}}, "alpha_pattern must be a number"),
        ({"target_modules": [1]}, "target_modules must be"),
        (adding(f"{QUERY}.lora_A.weight", 4, 64, value=torch.nan), "q_proj.lora_A.weight holds NaN"),
        (adding(f"{QUERY}.lora_A.weight", 4, 48), r"another model: .*q_proj has A \(4, 48\).* 64 by 64"),
        (adding(f"{QUERY}.lora_A.other.weight", 4, 64), "q_proj twice"),
        (adding(f"{QUERY}.lora_magnitude_vector", 64), "lora_magnitude_vector, but only"),
        (adding(f"{QUERY}.base_layer.bias", 64), "base_layer.bias, but only"),
        (adding(f"{PREFIX}model.embed_tokens.lora_embedding_A", 4, 263), "adapters of embeddings"),
        (adding(f"{PREFIX}model.layers.0.mlp.experts.0.up_proj.lora_A.weight", 4, 64), "adapters of experts"),
        (adding(f"{PREFIX}lm_head.base_layer.weight", 270, 64), "another vocabulary"),
        (renaming("q_proj", "query_key_value"), "another model: .*query_key_value.* no such matrix"),
        (renaming("layers.1", "layers.2"), "another model: .* has only 2 layers"),
        (without("layers.1"), "another model: it covers 1 layers"),
        (without(f"{QUERY}.lora_B"), "no lora_B for model.layers.1.self_attn.q_proj"),
        (without("lora"), "adapts nothing"),
    ],
)
def test_what_cannot_be_served_is_named_before_the_model_loads(change, message, folder, target):
    edit_adapter(folder, **change) if isinstance(change, dict) else edit_adapter(folder, change)
    with (
        mock.patch("outrider.builder.load_models", side_effect=AssertionError),
        pytest.raises(StartupError, match=f"^adapter sql: .*{message}") as refusal,
    ):
        Engine(target, lora_modules={"sql": folder})
    assert "\n" not in str(refusal.value)


def test_missing_and_damaged_files_are_named(folder, target):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    for source, message, removed in (
        (folder / WEIGHTS, "is a file; give the folder", None),
        (folder, "is cut short", WEIGHTS),
        (folder, f"has no {WEIGHTS}", CONFIG),
        (folder, f"has no {CONFIG}", None),
        (folder / "absent", "is neither a folder nor", None),
    ):
        with pytest.raises(StartupError, match=message):
            open_one(source, target)
        if removed:
            (folder / removed).unlink()


def test_an_adapter_is_downloaded_once_and_alone(remote, adapters):
    remote.push(adapters["sql"])
    folder, num_requests = fetch_adapter(NAME), remote.num_requests
    assert sorted(remote.downloads) == [CONFIG, WEIGHTS]
    assert (fetch_adapter(NAME), remote.num_requests) == (folder, num_requests)


@pytest.mark.full
def test_adapters_count_towards_the_memory_of_the_weights(tmp_path):
    base = tiny.write_checkpoint(tmp_path / "base")
    modules = {"large": write_adapter(tmp_path / "large", base, rank=2048)}
    with mock.patch.object(Backend, "free_memory", lambda _: (512 + 4) << 20):  # working space, and 4 MiB
        assert Engine(base, device="cpu", max_model_len=64).info.adapter_bytes == 0
        with pytest.raises(StartupError, match="weights"):
            Engine(base, device="cpu", max_model_len=64, lora_modules=modules)
