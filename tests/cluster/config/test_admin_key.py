"""The admin key that a server makes for itself, and where commands send it. test_lifecycle.py uses a real server."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from outrider_cluster.config.admin_key import use_stored_key
from outrider_cluster.config.loading import load_settings
from outrider_cluster.config.resolved import resolve_for_this_machine
from outrider_cluster.launch.local.display import _describe_admin_key
from outrider_cluster.launch.local.run_folder import RunFolder
from outrider_services.gateway.auth import Access
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.admin_client.local_key import find_local_key, read_key
from outrider_services.tools.errors import CommandError
from tests.ports import reserve_port

# It answers with the key that it was sent, and asks for one if there was none.
ECHO = """
import http.server, json, socketserver, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] else 401)
        self.end_headers()
        self.wfile.write(json.dumps(self.headers["Authorization"] or {}).encode())
socketserver.TCPServer.allow_reuse_address = True
server = socketserver.TCPServer((sys.argv[1], int(sys.argv[2])), Handler)
print(flush=True)
server.serve_forever()
"""


@pytest.fixture
def resolve(target, tmp_path):
    def make(**options):
        settings = load_settings({"target": str(target), "state_dir": tmp_path / "state"} | options)
        return resolve_for_this_machine(settings, loopback_only=True)

    return make


@contextmanager
def listening(folder, address, port, key=None):
    """Runs an echo server. With a `key`, its working directory is set up like the launcher's run folder."""
    folder.mkdir()
    if key:
        (folder / "key").write_text(key)
        RunFolder(folder).key_link.symlink_to(folder / "key")
    with subprocess.Popen([sys.executable, "-c", ECHO, address, str(port)], cwd=folder, stdout=subprocess.PIPE) as echo:
        try:
            assert echo.stdout.readline()
            yield
        finally:
            echo.kill()


def test_a_key_is_made_unless_one_is_given_and_then_kept(resolve, tmp_path):
    assert resolve(admin_key="admin").stored_key is resolve(api_key="api", admin_key="admin").stored_key is None
    assert not (tmp_path / "state").exists()
    first = resolve(api_key="api")
    path, key = first.stored_key.path, first.stored_key.path.read_text().strip()
    assert first.access.is_reserved(key) and len(key) >= 32
    assert (path.stat().st_mode & 0o777, list(path.parent.iterdir())) == (0o600, [path])
    lines = "\n".join(_describe_admin_key(first, "http://127.0.0.1:81"))
    assert f"cat {path}" in lines and "--url http://127.0.0.1:81" in lines and key not in lines

    path.chmod(0o644)
    (keys := tmp_path / "keys.yaml").write_text("team: key")
    assert resolve(keys_file=keys).access.admin_digest == first.access.admin_digest
    assert path.stat().st_mode & 0o777 == 0o600
    assert resolve().access.is_reserved(key) and resolve().access.has_open_reports
    assert not resolve(admin_key="admin").access.has_open_reports
    assert not resolve(api_key="api", admin_key="admin").access.is_reserved(key)


def test_servers_that_start_together_get_one_key(tmp_path):
    servers = [Access(api_keys=["api"]) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda access: use_stored_key(tmp_path, access), servers))
    assert all(access.is_reserved((tmp_path / "admin-key").read_text().strip()) for access in servers)


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [("state", "", "File exists"), ("state/admin-key", "\n", "holds no key"), ("state/admin-key", "api", "API keys")],
)
def test_without_a_usable_key_the_server_starts_with_its_admin_routes_closed(resolve, tmp_path, file, content, reason):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(content)
    closed = resolve(api_key="api")
    assert closed.access.admin_digest is None and not closed.access.has_open_reports
    warning = _describe_admin_key(closed, "")[0]
    assert "admin routes are closed" in warning and reason in warning


def test_another_users_key_is_not_used(tmp_path):
    (tmp_path / "key").write_text("theirs")
    with pytest.raises(ValueError, match="another user"):
        read_key(tmp_path / "key", os.geteuid() + 1)


def test_a_command_sends_a_key_only_to_the_server_that_made_it(tmp_path):
    port, other_port = reserve_port(), reserve_port()
    client = AdminClient(f"http://localhost:{port}", None)
    with listening(tmp_path / "other", "127.0.0.1", other_port, "other"):
        with listening(tmp_path / "own", "127.0.0.1", port, "own"), listening(tmp_path / "beside", "127.0.0.2", port):
            assert client.get("status") == client.get("status") == "Bearer own"
            assert AdminClient(f"127.0.0.1:{other_port}", None).get("status") == "Bearer other"
            assert AdminClient(f"127.0.0.1:{port}", "given").get("status") == "Bearer given"
            assert find_local_key("192.0.2.1", port) is None
            with pytest.raises(CommandError, match="--admin-key"):
                AdminClient(f"127.0.0.2:{port}", None).get("status")
        with listening(tmp_path / "successor", "127.0.0.1", port), pytest.raises(CommandError, match="--admin-key"):
            client.get("status")
