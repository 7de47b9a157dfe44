import threading
from functools import partial

import pytest
from huggingface_hub import HfApi, constants, get_cached_repo_tree, snapshot_download

from outrider.models import hub
from outrider.models.gguf import hub as gguf_hub
from outrider.models.lora import hub as lora_hub
from tests import gguf_files, tiny
from tests.mock_hub import MockHub


@pytest.fixture
def remote(tmp_path, monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        client = partial(snapshot_download, endpoint=server.url, cache_dir=tmp_path / "cache", token=False)
        monkeypatch.setattr(hub, "snapshot_download", client)
        monkeypatch.setattr(gguf_hub, "snapshot_download", client)
        monkeypatch.setattr(lora_hub, "snapshot_download", client)
        monkeypatch.setattr(
            gguf_hub, "get_cached_repo_tree", partial(get_cached_repo_tree, cache_dir=tmp_path / "cache")
        )
        monkeypatch.setattr(gguf_hub, "list_repo_files", HfApi(server.url, token=False).list_repo_files)
        hub._warn_once.cache_clear()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def gguf_content(tmp_path_factory):
    """The metadata and the tensors of a tiny Llama in Q8_0."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("gguf"))
    return gguf_files.describe(folder), gguf_files.convert(folder, ("Q8_0",))
