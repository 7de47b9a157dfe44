"""The options that depend on the model's files or on the machine."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from outrider import StartupError
from outrider.config import EngineConfig
from outrider.text.tokenizer import Tokenizer
from outrider_cluster.config import gpus
from outrider_cluster.config.expectations import compare_limits, compare_parsers, suggest_draft
from outrider_cluster.config.loading import load_arguments, load_settings
from outrider_cluster.config.resolved import resolve_for_cluster, resolve_for_this_machine
from outrider_learning.storage.fingerprint import inspect_model
from tests import tiny
from tests.gguf_files import write_gguf
from tests.services.gateway.chat import templates


@pytest.fixture
def resolve(target, tmp_path):
    defaults = {"target": str(target), "state_dir": tmp_path / "state"}
    return lambda **options: resolve_for_this_machine(load_settings(defaults | options), loopback_only=True)


def test_a_cluster_gets_the_engines_options(target):
    options = {"gpu_memory_utilization": 0.5, "max_num_seqs": 7, "max_num_batched_tokens": 99, "enforce_eager": True}
    layout = {"redis": "redis://host", "checkpoint_store": "/store", "keyless": True, "learn": False}
    resolved = resolve_for_cluster(
        load_arguments(layout | options | {"model": "m", "revision": "v1", "tokenizer": "t"})
    )
    assert {name: getattr(resolved.target_config, name) for name in options} == options
    assert (resolved.target, resolved.tokenizer) == ("m@v1", "t")
    assert resolved.draft_config.enforce_eager and resolved.draft_config.gpu_memory_utilization is None
    own = load_arguments(layout | {"model": "m", "revision": "v1", "tokenizer": "m"})
    assert resolve_for_cluster(own).tokenizer is None


def test_a_targets_own_mtp_layer_is_the_default_draft(resolve, target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "qwen")
    save_file({"mtp.fc.weight": np.zeros((2, 4), np.float32)}, folder / "model_mtp.safetensors")
    assert resolve(target=str(folder)).drafts == ()  # no other family's layer is known
    assert inspect_model(folder) == inspect_model(target)

    tiny.edit_config(folder, model_type="qwen3_5_text", architectures=["Qwen3_5ForCausalLM"])
    resolved = resolve(target=str(folder))
    assert (resolved.drafts, resolved.trains, suggest_draft(resolved.settings)) == (("mtp",), True, [])
    assert resolved.find_learning(resolved.identify(folder)).training.runtime.bases == {"mtp": None}
    for draft, expected in ("none", ()), ("eagle", ("eagle",)):
        assert resolve(target=str(folder), draft=draft).find_target_drafts(folder) == expected
    layout = {"redis": "redis://host", "checkpoint_store": "/store", "keyless": True}
    cluster = resolve_for_cluster(load_arguments(layout | {"model": "some/model"}))
    assert (cluster.find_target_drafts(folder), cluster.trains) == (("mtp",), False)

    (folder / "model_mtp.safetensors").unlink()
    assert resolve(target=str(folder)).drafts == ()


def test_quantization_must_be_the_checkpoints(resolve, target, tmp_path):
    with pytest.raises(StartupError, match=r"--quantization is fp8, but the checkpoint is not quantized.* --quantize"):
        resolve(quantization="fp8")
    awq = shutil.copytree(target, tmp_path / "awq")
    tiny.edit_config(awq, quantization_config={"quant_method": "awq"})
    assert resolve(target=str(awq), quantization="awq_marlin").target == str(awq)
    with pytest.raises(StartupError, match="--quantization is gptq, but the checkpoint is awq"):
        resolve(target=str(awq), quantization="gptq")
    gguf = str(write_gguf(target, tmp_path / "model.gguf"))
    assert resolve(target=gguf, quantization="gguf").target == gguf


def test_only_another_vocabulary_gets_other_learned_state(resolve, target, tmp_path):
    def storage(**options):
        resolved = resolve(**options)
        return resolved.find_learning(resolved.identify(target)).storage

    for name, swap in ("same", None), ("other", (1, 2)), ("third", (1, 3)):
        tiny.write_tokenizer(tmp_path / name, swap)
    (tmp_path / "same" / "chat_template.jinja").write_text("{{ messages }}")
    stores = [storage(), *(storage(tokenizer=str(tmp_path / name)) for name in ("same", "other", "third"))]
    assert stores[0].target_fingerprint == stores[1].target_fingerprint == inspect_model(target).fingerprint
    assert stores[0].weights == stores[1].weights
    assert len({each.target_fingerprint for each in stores}) == len({each.weights for each in stores}) == 3
    for path, message in (tmp_path, "has no tokenizer.json"), (target / "tokenizer.json", "name the folder"):
        with pytest.raises(StartupError, match=message):
            resolve(tokenizer=str(path))


@pytest.mark.parametrize(
    ("count", "options", "reserved"),
    [(2, {}, 1), (0, {}, 0), (2, {"device": "cpu"}, 0), (2, {"target_gpus": 0}, 0), (2, {"tensor_parallel": 1}, 0)],
)
def test_each_rank_reserves_a_gpu_where_the_machine_has_some(resolve, monkeypatch, count, options, reserved):
    monkeypatch.setattr(gpus, "count_gpus", lambda: count)
    assert resolve(**{"tensor_parallel": 2} | options).settings.target_gpus == reserved


def test_gpus_are_counted_as_torch_does():
    import torch

    assert gpus.count_gpus() == torch.cuda.device_count()


@pytest.mark.parametrize(
    ("template", "options", "notice"),
    [
        (templates.HERMES, {"tool_call_parser": "hermes"}, "already selects the Hermes format"),
        (templates.LLAMA, {"tool_call_parser": "hermes"}, "selects the Llama format, which is used"),
        (templates.NEMO, {"tool_call_parser": "mistral"}, "already selects the Mistral format"),
        (templates.XML, {"tool_call_parser": "qwen3_coder"}, "already selects the XML format"),
        (templates.HARMONY, {"tool_call_parser": "openai"}, "already selects the Harmony format"),
        (templates.HARMONY, {"reasoning_parser": "openai_gptoss"}, "blocks are always parsed"),
        (templates.GEMMA, {"reasoning_parser": "gemma4"}, "blocks are always parsed"),
        (templates.UNKNOWN, {"tool_call_parser": "mistral"}, "tools get a 400"),
        (templates.HERMES, {"reasoning_parser": "qwen3"}, "<think> blocks are always parsed"),
        (templates.HERMES, {"reasoning_parser": "mistral"}, "has <think> blocks, and those are parsed"),
        (templates.LLAMA, {"reasoning_parser": "qwen3"}, "no reasoning markers"),
    ],
    ids=range(11),
)
def test_a_named_parser_gets_a_line_with_the_format_that_is_used(target, template, options, notice):
    [line] = compare_parsers(load_settings(options), Tokenizer(target, template))
    assert notice in line


def test_options_that_the_device_does_not_take_get_a_line():
    config = EngineConfig(max_num_seqs=512, max_num_batched_tokens=8192, enforce_eager=True, gpu_memory_utilization=1)
    assert list(compare_limits(config, "cuda")) == list(compare_limits(EngineConfig(), "cpu")) == []
    flags = ["--max-num-batched-tokens", "--max-num-seqs", "--gpu-memory-utilization", "--enforce-eager"]
    assert [line.split()[0] for line in compare_limits(config, "cpu")] == flags


@pytest.mark.parametrize(
    ("flags", "is_told"),
    [
        ({"target": "a/model"}, True),
        ({"draft": "none"}, True),
        ({"draft": "self"}, True),
        ({"target": "a/model", "learn": False}, False),
        ({"target": "a/model", "draft": "eagle"}, False),
        ({}, False),
    ],
)
def test_a_start_with_nothing_to_train_names_the_head_in_one_line(flags, is_told):
    notices = suggest_draft(load_settings(flags))
    assert ["--draft eagle" in line for notice in notices for line in notice.splitlines()] == [True] * is_told
