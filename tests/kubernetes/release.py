"""A Helm release of the chart with tiny models, as an operator and a client see it."""

import json
import os
import shutil
import ssl
import subprocess
from base64 import b64decode
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import trustme

from tests.kubernetes.stand_in.network import NODE_ADDRESS
from tests.learning.rig import LEARNING_RATE
from tests.services.rig import wait_until
from tests.tools import ROOT, find

KAFKA, MODEL, TIMEOUT_S = f"{NODE_ADDRESS}:9092", "chat", 900
PROMPT, NUM_TOKENS = "Once upon", 100


class Release:
    def __init__(self, kubernetes, node, namespace, models):
        self._kubernetes, self._namespace = kubernetes, namespace
        self._core, self._ray = (f"/{api}/v1/namespaces/{namespace}" for api in ("api", "apis/ray.io"))
        self.host = f"outrider.{namespace}"
        self.url, self._verify = f"http://{self.host}:8000", True
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        kubernetes.create("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        spec = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
        claim = kubernetes.create(f"{self._core}/persistentvolumeclaims", {"metadata": {"name": "tiny"}, "spec": spec})
        wait_until(node.folder_of(claim).exists)
        shutil.copytree(models, node.folder_of(claim), dirs_exist_ok=True)
        options = {"served_model_name": MODEL, "device": "cpu", "dtype": "float32", "threads": 1, "kv_cache_gb": 0.05}
        options |= {"train_learning_rate": LEARNING_RATE, "train_after": 0, "train_on_drift": 0}
        values = {
            "model": {"target": "/tiny/first", "draft": "/tiny/draft"},
            "options": options,
            "kafka": {"servers": KAFKA, "topic": namespace},
            "extraVolumes": [{"name": "tiny", "persistentVolumeClaim": {"claimName": "tiny"}}],
            "extraVolumeMounts": [{"name": "tiny", "mountPath": "/tiny", "readOnly": True}],
        }
        self._folder = kubernetes.folder / namespace
        self._folder.mkdir()
        (self._folder / "values.yaml").write_text(json.dumps(values))
        (self._folder / "helm").symlink_to(ROOT / "helm")

    def apply(self, action, chart, *settings):
        """`helm install` or `helm upgrade`. Each setting is NAME=VALUE."""
        self.helm(action, chart, "-f", self._folder / "values.yaml", *(f"--set={setting}" for setting in settings))

    def shell(self, script):
        """Runs commands from the docs, beside the chart and the values, with kubectl and helm set up."""
        config = self._kubernetes.write_config(self._namespace, self._kubernetes.token, self._namespace)
        path = os.pathsep.join([*(str(Path(find(name)).parent) for name in ("helm", "kubectl")), os.environ["PATH"]])
        environment = os.environ | {"KUBECONFIG": str(config), "KUBECACHEDIR": str(self._folder), "PATH": path}
        subprocess.run(["sh", "-ec", script], cwd=self._folder, env=environment, check=True, timeout=TIMEOUT_S)

    def helm(self, action, *arguments):
        return self._kubernetes.helm(action, "outrider", *arguments, "-n", self._namespace)

    def list(self, kind, **parameters):
        return self._kubernetes.list(f"{self._ray if kind.startswith('ray') else self._core}/{kind}", **parameters)

    def add_certificate(self, secret):
        """Clients then speak HTTPS, and trust only this certificate's authority."""
        authority = trustme.CA()
        certificate = authority.issue_cert(self.host, "outrider")
        chain = certificate.cert_chain_pems[0].bytes() + authority.cert_pem.bytes()
        files = {"tls.crt": chain.decode(), "tls.key": certificate.private_key_pem.bytes().decode()}
        self._kubernetes.create(f"{self._core}/secrets", {"metadata": {"name": secret}, "stringData": files})
        self.url = f"https://{self.host}:8000"
        self._verify = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def key(self, name):
        return b64decode(self._kubernetes.get(f"{self._core}/secrets/outrider")["data"][name]).decode()

    def client(self):
        """It keeps its connections alive, as the library does by default, and tries nothing twice."""
        http = openai.DefaultHttpxClient(verify=self._verify, trust_env=False)
        key = self.key("api-key")
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, http_client=http, max_retries=0, timeout=120)

    def admin(self, path, body=None):
        headers = {"Authorization": f"Bearer {self.key('admin-key')}"}
        method = "GET" if body is None else "POST"
        with httpx.Client(headers=headers, verify=self._verify, trust_env=False, timeout=60) as http:
            return http.request(method, f"{self.url}/admin/{path}", json=body).raise_for_status().json()

    def replicas(self, role):
        with suppress(httpx.HTTPError):
            return [entry for entry in self.admin("status")["replicas"] if entry["role"] == role]
        return []

    def wait_for_new_cluster(self, old=None):
        """Waits until KubeRay has made another Ray cluster the active one, and every pod is that one's and ready."""

        def is_done():
            [service] = self.list("rayservices")
            active = service.get("status", {}).get("activeServiceStatus", {}).get("rayClusterName")
            pods = [pod for pod in self.list("pods") if "ray.io/cluster" in pod["metadata"]["labels"]]
            clusters = {pod["metadata"]["labels"]["ray.io/cluster"] for pod in pods}
            return active not in (None, old) and clusters == {active} and all(map(_is_ready, pods)) and active

        return wait_until(is_done, TIMEOUT_S)

    def send(self, prompts):
        """Returns once the trainer has them."""
        with self.client() as client:
            client.completions.create(
                model=MODEL, prompt=prompts, max_tokens=64, temperature=0, extra_body={"ignore_eos": True}
            )

        def num_records():
            return sum((entry.get("buffer") or {}).get("records", 0) for entry in self.replicas("trainer"))

        wait_until(lambda: num_records() >= len(prompts), TIMEOUT_S)

    def train(self, prompts):
        """Returns the version that a job on these prompts promotes."""
        self.send(prompts)
        job = self.admin("jobs", {})["id"]
        wait_until(lambda: self.admin(f"jobs/{job}")["finished"], TIMEOUT_S)
        drafts = self.admin("drafts")
        assert drafts["active"] == drafts["versions"][-1]["version"], self.admin(f"jobs/{job}")
        return drafts["versions"][-1]

    def uninstall(self):
        """Helm waits for what it made. KubeRay's clusters and pods must follow well within its own five minutes."""
        self.helm("uninstall", "--wait", "--timeout=150s")
        wait_until(lambda: not any(map(self.list, ("pods", "rayclusters", "rayservices", "services"))), 150)


def stream(client):
    """Returns a greedy reply's pieces."""
    options = {"max_tokens": NUM_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
    extras = {"ignore_eos": True, "store": False}
    *chunks, last = client.completions.create(model=MODEL, prompt=PROMPT, stream=True, extra_body=extras, **options)
    assert last.usage.completion_tokens == NUM_TOKENS
    return [chunk.choices[0].text for chunk in chunks]


def _is_ready(pod):
    return any((entry["type"], entry["status"]) == ("Ready", "True") for entry in pod["status"].get("conditions", []))
