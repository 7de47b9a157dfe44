"""`outrider dashboards push`, against a stand-in that keeps Grafana's documented rules for folders and dashboards."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from outrider_cluster.cli.dashboards import dashboards
from tests.dashboards.queries import FOLDER
from tests.ports import reserve_port

LOGINS = ("Bearer token", f"Basic {base64.b64encode(b'admin:p@ss').decode()}")


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, answer = self._answer(json.loads(content) if content else None)
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def _answer(self, body):
        folders, stored = self.server.folders, self.server.dashboards
        if self.headers.get("authorization") not in LOGINS:
            return 401, {"message": "Unauthorized"}
        match self.command, self.path.split("/")[1:]:
            case "GET", ["grafana", "api", "folders", uid] if uid in folders:
                return 200, {"uid": uid}
            case "POST", ["grafana", "api", "folders"] if body["uid"] not in folders:
                folders.add(body["uid"])
                return 200, body
            case "POST", ["grafana", "api", "dashboards", "db"] if body["folderUid"] in folders:
                if body["dashboard"].get("id") or (body["dashboard"]["uid"] in stored and not body.get("overwrite")):
                    return 412, {"message": "exists"}
                stored[body["dashboard"]["uid"]] = body["dashboard"]
                return 200, {"status": "success"}
        return 404, {"message": "Not found"}

    def log_message(self, *_):
        pass


@pytest.fixture
def grafana():
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.folders, server.dashboards, server.host = set(), {}, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def push(*arguments):
    return CliRunner().invoke(dashboards, arguments)


def test_it_installs_every_dashboard_and_can_be_repeated(grafana):
    assert push("--url", f"http://{grafana.host}/grafana", "--token", "token").exit_code == 0
    again = push("--url", f"http://admin:p%40ss@{grafana.host}/grafana/")
    assert f"http://{grafana.host}/grafana/d/outrider-serving\n" in again.output
    assert grafana.dashboards == {
        f"outrider-{file.stem}": json.loads(file.read_text()) for file in FOLDER.glob("*.json")
    }


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_in_the_environment_is_not_asked_for_loopback(grafana, monkeypatch, scheme):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"{scheme}://127.0.0.1:{reserve_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert push("--url", f"http://{grafana.host}/grafana", "--token", "token").exit_code == 0


def test_each_failure_is_one_line_without_the_password(grafana):
    cases = {
        f"http://admin:wrong-secret@{grafana.host}/grafana": "Editor role",
        f"http://admin:p%40ss@{grafana.host}": "404",
        f"http://admin:wrong-secret@127.0.0.1:{reserve_port()}": "cannot reach",
        "admin:wrong-secret@grafana": "--url must be",
    }
    for url, expected in cases.items():
        result = push("--url", url)
        [line] = result.output.splitlines()
        assert result.exit_code == 1 and expected in line and "secret" not in line
