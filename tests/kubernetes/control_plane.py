"""Kubernetes' own programs and KubeRay's operator, all real."""

import secrets
from contextlib import contextmanager

import trustme
import yaml

from tests.kubernetes.api import Kubernetes
from tests.ports import reserve_port
from tests.services.rig import wait_until
from tests.tools import installed, running

SERVICE_RANGE, API_SERVICE = "10.96.0.0/24", "10.96.0.1"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"


@contextmanager
def api_server(folder, address="127.0.0.1"):
    """With the operators' CRDs, and no controller."""
    token, port = secrets.token_hex(), reserve_port()
    etcd, peer = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    trustme.CA().private_key_pem.write_to_path(folder / "account.key")
    etcd_flags = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peer}"]
    flags = {
        "etcd-servers": etcd,
        "secure-port": port,
        "bind-address": address,
        "advertise-address": address,
        "endpoint-reconciler-type": "none" if address == "127.0.0.1" else "lease",  # no Service may lead to loopback
        "cert-dir": folder,
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "test",
        "service-account-key-file": "account.key",
        "service-account-signing-key-file": "account.key",
        "service-cluster-ip-range": SERVICE_RANGE,
    }
    with (
        running(folder, "etcd", "--unsafe-no-fsync", *etcd_flags),
        running(folder, "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())),
    ):
        kubernetes = Kubernetes(folder, f"https://{address}:{port}", token)
        wait_until(kubernetes.is_ready)
        for file in installed("crds").iterdir():
            _add_crd(kubernetes, file)
        yield kubernetes


@contextmanager
def controllers(kubernetes):
    """kube-controller-manager, kube-scheduler, and the operator with only the rights that its makers give it."""
    folder, operator = kubernetes.folder, installed("kuberay")
    for file in operator.glob("ray.io_*.yaml"):
        _add_crd(kubernetes, file)
    role = kubernetes.create(f"{_RBAC}/clusterroles", yaml.safe_load((operator / "role.yaml").read_text()))
    kubernetes.create("/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "operator"}})
    binding = {
        "metadata": {"name": "operator"},
        "roleRef": {"kind": "ClusterRole", "name": role["metadata"]["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "operator"}],
    }
    kubernetes.create(f"{_RBAC}/clusterrolebindings", binding)
    own_config = kubernetes.write_config("operator", kubernetes.token_of("default", "operator"))
    common = [f"--kubeconfig={kubernetes.config}", "--leader-elect=false", "--secure-port=0"]
    manager = ["--root-ca-file=apiserver.crt", "--controllers=*,-node-lifecycle-controller"]  # the node sends no lease
    with (
        running(folder, "kube-controller-manager", *common, *manager),
        running(folder, "kube-scheduler", *common),
        running(folder, "ray-operator", f"--kubeconfig={own_config}", "--enable-leader-election=false"),
    ):
        yield


def _add_crd(kubernetes, file):
    crd = yaml.load(file.read_text(), yaml.CSafeLoader)
    kubernetes.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
    path = f"/apis/{crd['spec']['group']}/v1/{crd['spec']['names']['plural']}"
    wait_until(lambda: kubernetes.http.get(path).status_code == 200)
