"""A client of a kube-apiserver."""

import json
import threading
from contextlib import suppress

import httpx

from tests.tools import output_of


class Kubernetes:
    def __init__(self, folder, url, token):
        self.folder, self.url, self.token = folder, url, token
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, headers=headers, verify=False, trust_env=False, timeout=60)
        self.config = self.write_config("admin", token)

    def write_config(self, name, token, namespace="default"):
        entries = {
            "cluster": {"server": self.url, "insecure-skip-tls-verify": True},
            "user": {"token": token},
            "context": {"cluster": "test", "user": "test", "namespace": namespace},
        }
        content = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        (file := self.folder / f"{name}.kubeconfig").touch(0o600)
        file.write_text(json.dumps(content | {"current-context": "test"}))
        return file

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").status_code == 200

    def get(self, path, **parameters):
        """Returns None for what does not exist."""
        response = self.http.get(path, params=parameters)
        return None if response.status_code == 404 else response.raise_for_status().json()

    def list(self, path, **parameters):
        return self.get(path, **parameters)["items"]

    def create(self, path, content, **parameters):
        response = self.http.post(path, json=content, params={"fieldValidation": "Strict"} | parameters)
        assert response.status_code == 201, response.text
        return response.json()

    def patch(self, path, content):
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        response = self.http.patch(path, content=json.dumps(content), headers=headers)
        assert response.status_code in (200, 404), response.text

    def token_of(self, namespace, account, **spec):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.create(path, {"spec": {"expirationSeconds": 86400} | spec})["status"]["token"]

    def watch(self, path, on_change):
        """Calls `on_change(item, exists)` on a new thread, for each present item and each change."""

        def follow():
            parameters = {"watch": "true", "resourceVersion": "0", "timeoutSeconds": 86400}
            with (
                suppress(httpx.TransportError),
                self.http.stream("GET", path, params=parameters, timeout=None) as events,
            ):
                for event in map(json.loads, events.iter_lines()):
                    on_change(event["object"], event["type"] != "DELETED")

        threading.Thread(target=follow, daemon=True).start()

    def helm(self, *arguments):
        return output_of("helm", "--kubeconfig", self.config, *arguments)
