"""A model that cannot be loaded gets one short line, which names the file and the real cause."""

import json
import os
import shutil

import pytest
import torch

from outrider import Engine, StartupError
from outrider.models.checkpoint import Checkpoint
from outrider.models.hub import fetch_model
from outrider_learning.storage.fingerprint import inspect_model
from tests.engine.models.test_folders import (
    EMBEDDING,
    INDEX,
    OUTPUT,
    SINGLE,
    changed,
    consolidated_beside_shards,
    without,
)

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"
JSON_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", INDEX]


def holding(content):
    return lambda path: path.write_bytes(content)


def cut_to(size):
    return lambda path: os.truncate(path, size)


def replaced_by(create):
    return lambda path: (path.unlink(), create(path))


ANY_DAMAGE = {
    "Git LFS pointer": holding(POINTER),
    "cut short": cut_to(100),
    "is a link to .*, which does not exist": replaced_by(lambda path: path.symlink_to("../blobs/gone")),
}
JSON_DAMAGE = ANY_DAMAGE | {
    "nested deeper than the limit": holding(b'{"a":' * 100_000 + b"0" + b"}" * 100_000),
    "nested deeper than the limit of 64": holding(b'{"a":' + b"[" * 600 + b"]" * 600 + b"}"),
    "number longer than the limit": holding(b'{"a":' + b"9" * 5000 + b"}"),
    "larger than the limit": cut_to(3 << 30),  # a sparse file
    "save it as UTF-8": holding("{}".encode("utf-16")),
    "not a regular file": replaced_by(os.mkfifo),
}
WEIGHT_DAMAGE = ANY_DAMAGE | {
    "cut short, at 0 bytes": cut_to(0),
    "cut short, at 20,000 of": cut_to(20_000),
    "torch.save": lambda path: torch.save({}, path),
    "web page": holding(b"<!DOCTYPE html><title>Sign in</title>"),
    "not a valid safetensors file": holding((200_000).to_bytes(8, "little") + b"[" * 100_000 + b"]" * 100_000),
}


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


def assert_refused(load, folder, pattern):
    with pytest.raises(StartupError, match=pattern) as refusal:
        load(folder)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 800


@pytest.mark.parametrize("cause", JSON_DAMAGE)
@pytest.mark.parametrize("name", JSON_FILES)
def test_a_damaged_json_file(folder, name, cause):
    consolidated_beside_shards(folder)
    JSON_DAMAGE[cause](folder / name)
    assert_refused(Engine, folder, f"/{name} .*{cause}")


@pytest.mark.parametrize("load", [Engine, inspect_model], ids=["engine", "launcher"])
@pytest.mark.parametrize("cause", WEIGHT_DAMAGE)
def test_damaged_weights(folder, cause, load):
    WEIGHT_DAMAGE[cause](folder / SINGLE)
    assert_refused(load, folder, f"/{SINGLE} .*{cause}")


def test_a_pointer_matters_only_in_a_file_that_is_read(folder):
    for name in ("tokenizer.model", "pytorch_model.bin"):
        (folder / name).write_bytes(POINTER)
    assert fetch_model(folder) == folder
    (folder / "tokenizer.json").unlink()
    assert_refused(fetch_model, folder, "tokenizer.model is a Git LFS pointer")
    (folder / "chat_template.jinja").write_bytes(POINTER)
    assert_refused(fetch_model, folder, "chat_template.jinja is a Git LFS pointer")


def test_an_adapter_is_never_left_out_in_silence(folder, caplog):
    (folder / "adapter_config.json").write_text("{}")
    assert fetch_model(folder) == folder
    assert "not those of adapter_config.json" in caplog.text
    (folder / SINGLE).rename(folder / "adapter_model.safetensors")
    assert_refused(Engine, folder, "PEFT adapter")
    (folder / "config.json").unlink()
    assert_refused(Engine, folder, "PEFT adapter")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (changed(without(OUTPUT)), "no tensor lm_head.weight, and its tie_word_embeddings is false"),
        (changed(without(EMBEDDING)), "no tensor model.embed_tokens.weight"),
        (changed(transformers_weights="gone.safetensors"), "has no gone.safetensors"),
        (changed(transformers_weights="../other/model.safetensors"), "not a file in the model's folder"),
        (changed(transformers_weights=7), "transformers_weights must name"),
        (changed(model_type=...), "no model_type"),
        (changed(model_type="x" * 100_000), "transformers does not know"),
        (changed(model_type="qwen2", num_hidden_layers=10**12), "num_hidden_layers must be from 1 to"),
        (changed(model_type="mistral", sliding_window=-1), "sliding_window must be"),
        (changed(rope_parameters={"full_attention": {"rope_type": "default"}}), "a RoPE variant for each layer"),
        (changed(layer_types=7, architectures=7, rope_scaling=7), "cannot read .*config.json"),
        (changed(quantization_config="int4"), "quantization_config"),
        (changed(rope_parameters={"rope_type": "linear", "factor": 0}), "factor must be a positive number"),
        (changed(rope_parameters={"rope_type": "default", "rope_theta": 10**400}), "rope_theta"),
    ],
)
def test_a_config_that_does_not_fit(folder, change, named):
    change(folder)
    assert_refused(Checkpoint, folder, named)


def test_what_is_missing_is_named(folder, tmp_path):
    assert_refused(fetch_model, folder / SINGLE, "is a file; a model is a folder")
    assert_refused(fetch_model, tmp_path, "has no config.json")
    (folder / SINGLE).rename(folder / "pytorch_model.bin")
    assert_refused(fetch_model, folder, "only safetensors weights")
    (folder / INDEX).write_text(json.dumps({"weight_map": {OUTPUT: "parts/1.safetensors"}}))
    assert_refused(fetch_model, folder, f"has no parts/1.safetensors, which {INDEX} lists")
