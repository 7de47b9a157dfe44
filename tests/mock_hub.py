"""A hub with one repository on a loopback port, for the real client to download from."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "some/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # oldest first, each with its files' contents
        self.downloads = []
        self.num_requests = 0
        self.is_down = False

    def push(self, folder):
        files = filter(lambda path: path.is_file(), folder.rglob("*"))
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.num_requests += 1
        if hub.is_down:
            self._reply(403, b"")
        elif found := re.fullmatch(rf"/api/models/{NAME}/tree/(\w+)", path):
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                for name, content in hub.commits.get(found[1], list(hub.commits.values())[-1]).items()
            ]
            self._reply(200, json.dumps(entries).encode())
        elif path.startswith(f"/api/models/{NAME}"):
            self._reply(200, json.dumps({"id": NAME, "sha": list(hub.commits)[-1]}).encode())
        elif found := re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", path):
            content = hub.commits[found[1]][found[2]]
            hub.downloads += [found[2]] if self.command == "GET" else []
            self._reply(200, content, {"X-Repo-Commit": found[1], "ETag": f'"{_digest(content)}"'})
        else:
            self._reply(404, b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(content):
    return hashlib.sha1(content).hexdigest()
