"""`helm install` against a real kube-apiserver, which has the operators' CRDs and no kubelet."""

import json
import secrets
from contextlib import suppress

import httpx
import pytest
import trustme
import yaml

from tests.helm.chart import CHART, EXAMPLES
from tests.ports import reserve_port
from tests.services.rig import wait_until
from tests.tools import installed, output_of, run, running


class Kubernetes:
    def __init__(self, folder, url, token):
        self.http = httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, verify=False, trust_env=False
        )
        self.config = folder / "kubeconfig"
        entries = {
            "cluster": {"server": url, "insecure-skip-tls-verify": True},
            "user": {"token": token},
            "context": {"cluster": "test", "user": "test"},
        }
        content = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        self.config.touch(0o600)
        self.config.write_text(json.dumps(content | {"current-context": "test"}))

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").status_code == 200

    def create(self, path, content, **parameters):
        response = self.http.post(path, json=content, params={"fieldValidation": "Strict"} | parameters)
        assert response.status_code == 201, response.text

    def helm(self, *arguments):
        return output_of("helm", "--kubeconfig", self.config, *arguments)


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), reserve_port()
    etcd, peer = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    trustme.CA().private_key_pem.write_to_path(folder / "account.key")
    etcd_flags = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peer}"]
    flags = {
        "etcd-servers": etcd,
        "secure-port": port,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "test",
        "service-account-key-file": "account.key",
        "service-account-signing-key-file": "account.key",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    with (
        running(folder, "etcd", "--unsafe-no-fsync", *etcd_flags),
        running(folder, "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())),
    ):
        kubernetes = Kubernetes(folder, f"https://127.0.0.1:{port}", token)
        wait_until(kubernetes.is_ready, timeout=120)
        for file in installed("crds").iterdir():
            crd = yaml.load(file.read_text(), yaml.CSafeLoader)
            kubernetes.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
            path = f"/apis/{crd['spec']['group']}/v1/{crd['spec']['names']['plural']}"
            wait_until(lambda path=path: kubernetes.http.get(path).status_code == 200)
        yield kubernetes


def pod_templates(content):
    if isinstance(content, dict) and "containers" in content.get("spec", {}):
        yield content
    elif isinstance(content, dict | list):
        for inner in content.values() if isinstance(content, dict) else content:
            yield from pod_templates(inner)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_installs_upgrades_and_has_restricted_pods(kubernetes, example):
    namespace, labels = example.stem, {"pod-security.kubernetes.io/enforce": "restricted"}
    root = f"/api/v1/namespaces/{namespace}"
    kubernetes.create("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
    kubernetes.create(f"{root}/serviceaccounts", {"metadata": {"name": "default"}})
    release = ["outrider", CHART, "-n", namespace, "-f", example]

    def passwords():
        found = kubernetes.http.get(f"{root}/secrets", params={"labelSelector": "app.kubernetes.io/part-of"}).json()
        return [secret["data"] for secret in found["items"]]

    assert "port-forward service/outrider" in kubernetes.helm("install", *release)
    first_passwords = passwords()
    kubernetes.helm("upgrade", *release, "--set", "target.replicas=3")
    assert passwords() == first_passwords != []

    objects = [
        item for item in yaml.safe_load_all(kubernetes.helm("get", "manifest", "outrider", "-n", namespace)) if item
    ]
    [rendered] = [item for item in objects if item["kind"] == "RayService"]
    rendered["metadata"]["name"] = "strict"  # the server would otherwise drop a misspelt field in silence
    kubernetes.create(f"/apis/ray.io/v1/namespaces/{namespace}/rayservices", rendered, dryRun="All")
    templates = list(pod_templates(objects))
    assert len(templates) >= (6 if example.stem in ("cpu-trial", "one-gpu") else 7)  # those two have no draft pod
    for template in templates:
        template["spec"].setdefault("volumes", []).append({"name": "data", "emptyDir": {}})  # a StatefulSet's claim
        kubernetes.create(f"{root}/pods", template | {"metadata": template["metadata"] | {"name": "pod"}}, dryRun="All")
    for item in objects:  # no controller runs here, so this is as far as a volume's deletion can be followed
        if (item["kind"], item["metadata"]["name"]) == ("StatefulSet", "outrider-kafka"):
            stored = kubernetes.http.get(f"/apis/apps/v1/namespaces/{namespace}/statefulsets/outrider-kafka").json()
            assert stored["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"
    kubernetes.helm("uninstall", "outrider", "-n", namespace)


def test_the_server_does_check_a_ray_service(kubernetes):
    broken = ["install", "broken", CHART, "--set", "target.tolerations[0].tolerationSeconds=soon"]
    assert "tolerationSeconds" in run("helm", "--kubeconfig", kubernetes.config, *broken).stderr
