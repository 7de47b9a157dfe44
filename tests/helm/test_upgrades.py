"""What the chart renders for KubeRay's upgrades, rights and clean-up. tests/cluster/test_handover.py has the probe."""

import base64
import json

import pytest

from tests.helm.chart import container, groups, pod, ray_service, refusal, render


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"learn": False}, {}),
        ({"learn": False}, {"learn": False, "placement": "split"}),
        pytest.param({}, {"model": {"name": "b"}}, marks=pytest.mark.full),
    ],
)
def test_a_new_role_or_name_starts_a_second_cluster(before, after):
    """KubeRay changes the live cluster if the only difference is a worker group at the end."""
    assert groups(render(**before))["head"] != groups(render(**after))["head"]


def test_the_service_takes_only_gateways_and_their_probe_asks_which_cluster_is_active(default):
    selector = default["Service", "outrider"]["spec"]["selector"].items()
    chosen = [
        role for role, group in groups(default).items() if selector <= group["template"]["metadata"]["labels"].items()
    ]
    assert chosen == ["gateway"]
    assert container(default, "gateway")["readinessProbe"]["httpGet"]["path"] == "/health?active"
    for role in groups(default):  # KubeRay's Service may reach any pod's proxy, and each must name its cluster
        assert {"name": "KUBERAY_SERVE_SERVICE", "value": "outrider-serve-svc:8000"} in container(default, role)["env"]


def test_an_old_cluster_outlives_its_last_request():
    objects = render(drainSeconds=200)
    probe = container(objects, "gateway")["readinessProbe"]
    leaves_after = probe["periodSeconds"] * probe["failureThreshold"] + probe["timeoutSeconds"]
    assert probe["failureThreshold"] > 2  # so a new gateway has two probes in which to become ready
    assert ray_service(objects)["rayClusterDeletionDelaySeconds"] > leaves_after + 200


def test_kuberay_has_no_need_to_rewrite_the_ray_service(default):
    assert default["RayService", "outrider"]["metadata"]["finalizers"] == ["ray.io/rayservice-finalizer"]


def test_the_ray_service_has_no_empty_map(default):
    """Server-side apply would make a null of one that had entries, and the upgrade or rollback would be refused."""
    assert ": {}" not in json.dumps(ray_service(default))


def test_an_uninstall_waits_a_minute_at_most_for_the_redis_clean_up():
    metadata = render(head={"faultTolerance": {"enabled": True}})["RayService", "outrider"]["metadata"]
    assert metadata["annotations"] == {"ray.io/gcs-ft-deletion-timeout": "60"}


def test_no_worker_has_an_api_token_or_the_autoscalers_account():
    objects = render(serviceAccountName="bucket", placement="split")
    assert "serviceAccountName" not in pod(objects, "head")
    assert pod(objects, "head")["automountServiceAccountToken"]
    for role in ("gateway", "target", "draft", "trainer"):
        assert pod(objects, role).items() >= {("serviceAccountName", "bucket"), ("automountServiceAccountToken", False)}


def test_a_render_without_a_cluster_is_stable_or_refused():
    assert "set secrets.existingSecret and secrets.servicesSecret" in refusal("learn=true")
    assert "set secrets.existingSecret and" in refusal("secrets.apiKey=only-one")
    own_redis_for_head = "redis.external=true,secrets.existingSecret=keys,head.faultTolerance.enabled=true"
    assert "set secrets.servicesSecret" in refusal(own_redis_for_head)

    secrets = {"apiKey": "a", "adminKey": "b", "servicesSecret": "passwords"}
    first, second = (render(secrets=secrets, head={"faultTolerance": {"enabled": True}}) for _ in range(2))
    assert first == second
    assert base64.b64decode(first["Secret", "outrider"]["data"]["api-key"]) == b"a"
    assert "outrider-services" not in str(first)
