import json

import pytest

from tests import tiny
from tests.cluster.server import ADMIN_KEY, MAX_REQUESTS, Server


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The tests of the shared server run together: those that expect it untouched first, and its stop last."""
    sharing = [item for item in items if "cluster" in item.nodeid.split("/") and "server" in item.fixturenames]
    sharing.sort(key=lambda item: (bool(item.get_closest_marker("stops_server")), item.path.name != "test_serve.py"))
    items[:] = [*sharing, *(item for item in items if item not in sharing)]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its context is long enough that an endless request outlasts any test."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=65536)
    defaults = folder / "generation_config.json"
    defaults.write_text(json.dumps(json.loads(defaults.read_text()) | {"top_k": 1}))
    return folder


@pytest.fixture(scope="session")
def server(model, tmp_path_factory):
    """One real server for every test that can leave it serving."""
    folder = tmp_path_factory.mktemp("serve")
    (folder / "home").mkdir()
    (folder / "config.yaml").write_text(f"max_requests: {MAX_REQUESTS}\ndraft_precision: exact\ndtype: float32\n")
    flags = ["--target", model, "--draft", model, "--config", folder / "config.yaml", "--kv-cache-gb", 0.2]
    flags += ["--drain-seconds", 600, "--chat-template", folder / "chat.jinja", "--cors-origins", "https://app.example"]
    flags += ["--allowed-hosts", "LLM.example"]
    (folder / "chat.jinja").write_text("Q: {{ messages[-1].content }}")
    others_ray = {"RAY_ADDRESS": "127.0.0.1:1", "RAY_AUTH_MODE": "disabled"}
    with Server(folder, *flags, OUTRIDER_ADMIN_KEY=ADMIN_KEY, HOME=str(folder / "home"), **others_ray) as server:
        yield server.wait_until_ready()
