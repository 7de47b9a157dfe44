"""Downloads, with the hub's client replaced by one that copies from a folder."""

import shutil
from fnmatch import fnmatch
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
        for file in [] if local_files_only else source.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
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
