"""Downloads, with the hub's client replaced by one that copies from a folder."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import errors

from outrider import StartupError
from outrider.models import hub
from tests import tiny


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """The repository's folder. Downloads land in `cache`, beside it."""
    source = tiny.write_checkpoint(tmp_path / "remote")

    def download(name, revision, allow_patterns, local_files_only=False):
        assert name == "some/model"
        cache = tmp_path / (revision or "cache")
        if local_files_only and not cache.is_dir():
            raise errors.LocalEntryNotFoundError(name)
        cache.mkdir(exist_ok=True)
        for file in [] if local_files_only else filter(Path.is_file, source.rglob("*")):
            if any(fnmatch(str(path := file.relative_to(source)), pattern) for pattern in allow_patterns):
                (cache / path).parent.mkdir(exist_ok=True)
                shutil.copy(file, cache / path)
        return str(cache)

    monkeypatch.setattr(hub, "snapshot_download", download)
    return source


def test_only_needed_files_are_fetched_and_only_once(remote):
    (remote / "pytorch_model.bin").touch()
    folder = hub.fetch_model("some/model")
    assert {file.name for file in remote.iterdir()} - {file.name for file in folder.iterdir()} == {"pytorch_model.bin"}
    shutil.rmtree(remote)
    assert hub.fetch_model("some/model") == folder


@pytest.mark.parametrize(("model_type", "is_fetched"), [("qwen3_5_text", True), ("llama", False)])
def test_an_mtp_layer_in_a_file_of_its_own_is_fetched(remote, model_type, is_fetched):
    (remote / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    (remote / "model_mtp.safetensors").touch()
    assert (hub.fetch_model("some/model") / "model_mtp.safetensors").exists() == is_fetched


@pytest.mark.parametrize(
    ("model_type", "shard", "others"),
    [
        ("gpt_oss", "model-00000-of-00002.safetensors", "original/model.safetensors original/config.json metal/x.bin"),
        ("mistral3", "model-00001-of-00004.safetensors", "consolidated.safetensors params.json tekken.json"),
        ("qwen3_5", "model.safetensors-00001-of-00001.safetensors", "mtp.safetensors preprocessor_config.json"),
    ],
)
def test_of_a_published_repository_only_what_its_index_lists_is_fetched(remote, model_type, shard, others):
    (remote / "config.json").write_text(json.dumps({"model_type": model_type}))
    (remote / "model.safetensors").rename(remote / shard)
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    needed = {file.name for file in remote.iterdir()}
    for other in others.split():
        (remote / other).parent.mkdir(exist_ok=True)
        (remote / other).touch()
    assert {file.name for file in hub.fetch_model("some/model").iterdir()} == needed


def test_a_cached_model_with_only_a_tekken_file_needs_no_network(remote, monkeypatch):
    (remote / "tokenizer.json").rename(remote / "tekken.json")
    (remote / "tokenizer_config.json").unlink()
    folder = hub.fetch_model("some/model")
    monkeypatch.setattr(hub, "snapshot_download", client := mock.Mock(wraps=hub.snapshot_download))
    assert hub.fetch_model("some/model") == folder
    assert all(call.kwargs["local_files_only"] for call in client.call_args_list)


def test_a_cached_multimodal_model_gets_its_processors_template(remote, monkeypatch):
    (remote / "config.json").write_text('{"model_type": "mistral3", "text_config": {}}')
    (remote / "chat_template.json").write_text("{}")
    (template := hub.fetch_model("some/model") / "chat_template.json").unlink()
    download = hub.snapshot_download

    def download_with_list(name, revision, allow_patterns, local_files_only):
        if local_files_only and template.name in allow_patterns:
            raise errors.LocalEntryNotFoundError(name)
        return download(name, revision, allow_patterns, local_files_only)

    monkeypatch.setattr(hub, "snapshot_download", download_with_list)
    hub.fetch_model("some/model", complete_cache=True)
    assert template.is_file()


@pytest.mark.parametrize("change", [{"use_bidirectional_attention": True}, {"hidden_activation": "relu"}])
def test_an_unsupported_gemma_is_refused_before_its_weights_are_fetched(remote, change):
    (remote / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | change))
    with pytest.raises(StartupError, match=next(iter(change))):
        hub.fetch_model("some/model")
    assert not list(remote.parent.glob("cache/*.safetensors"))


def test_a_revision_is_fetched_apart_and_a_folder_may_have_an_at_sign(remote):
    assert hub.fetch_model("some/model").name == "cache"
    assert hub.fetch_model("some/model@v2").name == "v2"
    assert hub.fetch_model(remote.rename(remote.with_name("a@b"))).name == "a@b"


def test_an_interrupted_download_is_completed(remote):
    weights = hub.fetch_model("some/model") / "model.safetensors"
    weights.unlink()
    hub.fetch_model("some/model")
    assert weights.is_file()


def test_an_unsupported_family_is_refused_before_its_weights_are_fetched(remote):
    (remote / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(StartupError, match="is a mamba model"):
        hub.fetch_model("some/model")
    assert not list(remote.parent.glob("cache/*.safetensors"))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("no", response=mock.MagicMock()), "is gated"),
        (errors.RepositoryNotFoundError("no", response=mock.MagicMock()), "neither a folder nor a model"),
        (errors.RevisionNotFoundError("no", response=mock.MagicMock()), "has no revision"),
        (ConnectionError("no route\nto the hub"), "downloading it failed: no route; check"),
    ],
)
def test_a_failed_download_is_one_line(monkeypatch, error, message):
    monkeypatch.setattr(hub, "snapshot_download", mock.Mock(side_effect=[FileNotFoundError(), error]))
    with pytest.raises(StartupError, match=message):
        hub.fetch_model("some/model")


@pytest.mark.parametrize("name", ["~nobody-by-this-name/model", "x" * 300, "./no/such/folder"])
def test_a_name_that_is_neither_is_one_line(name):
    with pytest.raises(StartupError, match="neither a folder nor a model"):
        hub.fetch_model(name)
