"""`helm install` against a real kube-apiserver, which has the operators' CRDs and no kubelet."""

import pytest
import yaml

from tests.helm.chart import CHART, EXAMPLES
from tests.kubernetes.control_plane import api_server
from tests.tools import run


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as kubernetes:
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
