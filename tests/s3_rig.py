"""A real S3 server of the tests' own: SeaweedFS on loopback, with one bucket and three identities.

full       may do anything. SeaweedFS even makes a missing bucket when it writes there.
prefix     may read, list, write and delete under BUCKET/PREFIX/ only. SeaweedFS refuses its bulk deletes.
no_delete  may read, list and write in BUCKET. Its deletes are denied as S3 denies them.
"""

import json
import os
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest
from s3fs import S3FileSystem

from tests.ports import reserve_port
from tests.services.rig import wait_until
from tests.tools import running

BUCKET, PREFIX = "drafts", "team"
_SECRET = "s3-secret-1234"
_RIGHTS = {
    "full": ["Admin"],
    "prefix": [f"{action}:{BUCKET}/{PREFIX}/*" for action in ("Read", "List", "Write")],
    "no_delete": [f"{action}:{BUCKET}" for action in ("Read", "List", "Write")],
}
# No setting of the machine's may apply, and botocore must never look for credentials elsewhere.
_ISOLATED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "no_proxy": "127.0.0.1",
}
_DENIED = "<Code>AccessDenied</Code><Message>Access Denied</Message>"


class S3:
    def __init__(self, pid, ports):
        self.pid = pid
        self._ports = ports

    def environment(self, identity):
        """The variables that make s3fs act as this identity, in any process."""
        endpoint = f"http://127.0.0.1:{self._ports[identity]}"
        login = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": identity, "AWS_SECRET_ACCESS_KEY": _SECRET}
        return _ISOLATED | login

    @contextmanager
    def acting_as(self, identity):
        """Whatever first uses an s3:// URL within the block is this identity.

        Yields a file system that caches nothing, and stays this identity after the block.
        """
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            for name, value in self.environment(identity).items():
                patch.setenv(name, value)
            S3FileSystem.clear_instance_cache()
            try:
                files = S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
                files.connect()
                yield files
            finally:
                S3FileSystem.clear_instance_cache()


class _DenyingDeletes(BaseHTTPRequestHandler):
    """A proxy, since in SeaweedFS the right to write includes deleting in bulk."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        if self.command == "DELETE" and "uploadId" not in query:
            self._send_xml(403, f"<Error>{_DENIED}</Error>")
        elif self.command == "POST" and "delete" in query:
            keys = [escape(key.text) for key in ElementTree.fromstring(body).iterfind(".//{*}Key")]
            errors = "".join(f"<Error><Key>{key}</Key>{_DENIED}</Error>" for key in keys)
            self._send_xml(200, f"<DeleteResult>{errors}</DeleteResult>")
        else:
            with closing(HTTPConnection("127.0.0.1", self.server.s3_port)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))  # the signature covers Host
                reply = connection.getresponse()
                self._send(reply.status, dict(reply.getheaders()), reply.read())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass

    def _send_xml(self, status, text):
        self._send(status, {"Content-Type": "application/xml"}, text.encode())

    def _send(self, status, headers, body):
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def _proxying(s3_port):
    with ThreadingHTTPServer(("127.0.0.1", 0), _DenyingDeletes) as proxy:
        proxy.s3_port = s3_port
        threading.Thread(target=proxy.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield proxy.server_port
        finally:
            proxy.shutdown()


@contextmanager
def _running_seaweedfs(folder):
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": _SECRET}], "actions": actions}
        for name, actions in _RIGHTS.items()
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")  # one volume a bucket, not seven
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.{kind}": reserve_port() for part in parts for kind in ("port", "port.grpc")}
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",  # so that it holds no election
        "volume.max": 100,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "identities.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    log, ready_lines = folder / "weed.log", ("Start Seaweed S3 API Server", "added volume server")
    with running(folder, "weed", "server", *(f"-{name}={value}" for name, value in flags.items())) as process:
        wait_until(lambda: process.poll() is not None or all(line in log.read_text() for line in ready_lines))
        assert process.poll() is None, log.read_text()[-2000:]
        yield process.pid, ports["s3.port"]


@contextmanager
def serving_s3(folder):
    with _running_seaweedfs(folder) as (pid, port), _proxying(port) as proxy_port:
        server = S3(pid, {"full": port, "prefix": port, "no_delete": proxy_port})
        with server.acting_as("full") as files:
            files.mkdir(BUCKET)
        yield server
