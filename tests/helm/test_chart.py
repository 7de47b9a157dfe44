"""What the chart renders. tests/cluster/test_nodes.py runs its Serve config."""

import json
import os
import subprocess

import pytest
from ray.serve.schema import ServeDeploySchema

from outrider_cluster.config.loading import load_arguments
from outrider_cluster.config.resolved import resolve_for_cluster
from outrider_cluster.config.settings import Settings, variable_name
from outrider_cluster.deployments import replica
from tests.helm.chart import OWN_SECRETS, container, groups, ray_service, refusal, render, serve_config, settings
from tests.tools import ROOT, output_of, run, shell_environment


@pytest.mark.parametrize(
    ("example", "values", "roles"),
    [
        (None, {}, "gateway target trainer"),
        ("one-gpu", {}, "gateway target trainer"),
        ("cpu-trial", {"placement": "split", "learn": False}, "gateway target draft"),
        ("llama-70b", {}, "gateway target draft trainer"),
        (None, {"model": {"draft": "none"}}, "gateway target"),
        (None, {"model": {"draft": "eagle, lookahead"}, "placement": "split"}, "gateway target trainer"),
        ("gpu-cluster", {"checkpoints": {"url": ""}}, "gateway target draft trainer"),
    ],
)
def test_the_pods_variables_and_the_arguments_make_valid_settings(example, values, roles, monkeypatch):
    objects = render(example, **values)
    assert list(groups(objects)) == ["head", *roles.split()]
    for variable in container(objects, "head")["env"]:
        from_secret = "redis://secret" if variable["name"] == "OUTRIDER_REDIS" else f"{variable['name']}-secret"
        monkeypatch.setenv(variable["name"], variable.get("value", from_secret))
    config = ServeDeploySchema.model_validate(serve_config(objects))
    assert len(config.applications) == len(roles.split()) - 1
    for application in config.applications:
        plan = resolve_for_cluster(load_arguments(application.args))
        assert (plan.is_split, plan.trains) == ("draft" in roles, "trainer" in roles)
        assert not plan.access.is_keyless and plan.access.admin_digest


def test_half_a_gpu_puts_two_replicas_in_a_pod():
    objects = render("gpu-cluster", draft={"replicas": 3, "maxReplicas": 5})
    draft = groups(objects)["draft"]
    assert draft["replicas"] == 2
    assert draft["rayStartParams"]["resources"] == """'{"outrider_draft": 2}'"""
    assert container(objects, "draft")["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert draft["template"]["spec"]["nodeSelector"] == {"pool": "small-gpus"}
    assert "nvidia.com/gpu" not in container(objects, "gateway")["resources"]["limits"]


def test_a_tensor_parallel_target_gets_a_gpu_for_each_rank():
    objects = render("llama-70b")
    assert container(objects, "target")["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert groups(objects)["target"]["rayStartParams"]["num-gpus"] == "4"
    assert serve_config(objects)["applications"][0]["args"].items() >= {("tensor_parallel", 4), ("target_gpus", 1)}


def test_a_replica_count_restarts_nothing_and_a_model_starts_a_new_cluster():
    before, scaled, upgraded = render(), render(target={"replicas": 3}), render(model={"target": "other/model"})
    assert serve_config(scaled)["applications"][0]["args"] == serve_config(before)["applications"][0]["args"]
    assert groups(scaled)["target"]["template"] == groups(before)["target"]["template"]
    assert ray_service(before)["rayClusterConfig"]["enableInTreeAutoscaling"]  # or no pod would come for the new ones
    assert groups(before)["target"]["maxReplicas"] >= 3
    assert groups(upgraded)["head"]["template"] != groups(before)["head"]["template"]


def test_secrets_stay_in_secrets_and_text_stays_text():
    given = {"apiKey": "sk-api", "adminKey": "sk-admin", "hubToken": "sk-hub", "redisUrl": "redis://:sk-pw@redis"}
    odd = "a/b\": {{ x }} #'$(reboot)"
    objects = render(secrets=given, redis={"external": True}, model={"target": odd})
    assert "sk-" not in json.dumps([item for (kind, _), item in objects.items() if kind != "Secret"])
    assert serve_config(objects)["applications"][0]["args"]["target"] == odd
    assert ray_service(objects)["rayClusterConfig"]["authOptions"] == {"mode": "token"}


def test_the_ingress_leaves_out_the_admin_routes_and_alerts_watch_this_release():
    objects = render("gpu-cluster")
    [rule] = objects["Ingress", "outrider"]["spec"]["rules"]
    assert {path["path"] for path in rule["http"]["paths"]} == {"/v1", "/tokenize", "/detokenize", "/health"}
    for alert in objects["PrometheusRule", "outrider"]["spec"]["groups"][0]["rules"]:
        assert 'job="llm/outrider"' in alert["expr"] and "job=~" not in alert["expr"]
    dashboard = objects["ConfigMap", "outrider-serving"]["data"]["outrider-serving.json"]
    assert dashboard == (ROOT / "dashboards" / "serving.json").read_text()


def test_an_ingress_goes_without_tls_only_when_told_to():
    objects = render(ingress={"enabled": True, "host": "llm.example", "allowPlainHttp": True})
    assert "tls" not in objects["Ingress", "outrider"]["spec"]


def test_the_brokers_volume_goes_with_it_and_the_registrys_stays():
    objects = render()
    kafka, redis = (objects["StatefulSet", f"outrider-{name}"]["spec"] for name in ("kafka", "redis"))
    assert kafka["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"
    assert "persistentVolumeClaimRetentionPolicy" not in redis


def test_the_registrys_redis_has_a_limit_that_admits_the_default_size_of_stored_responses():
    objects = render(head={"faultTolerance": {"enabled": True}})
    own, heads = (
        objects["StatefulSet", f"outrider-{name}"]["spec"]["template"]["spec"]["containers"][0]
        for name in ("redis", "head-redis")
    )
    limit = 3 * int(Settings.model_fields["responses_gb"].default * 1024)
    assert own["command"][-4:] == ["--maxmemory", f"{limit}mb", "--save", ""]
    assert limit < 1024 and own["resources"]["limits"]["memory"] == "1Gi"
    assert "--maxmemory" not in heads["command"]


def test_a_worker_is_ready_only_while_a_replica_has_marked_it(tmp_path):
    shell, *arguments, path = container(render(), "target")["readinessProbe"]["exec"]["command"]
    assert path == serve_config(render())["applications"][0]["args"]["state_dir"] + "/target.ready"

    def is_ready(folder):
        command = [f"/bin/{shell}", *arguments, folder / "target.ready"]
        return subprocess.run(command, env=shell_environment(), check=False, capture_output=True).returncode == 0

    assert not is_ready(tmp_path / "missing")
    assert not is_ready(tmp_path)
    replica.mark_ready(tmp_path, "target")
    assert is_ready(tmp_path)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("target.replica=2", "replica"),
        ("target.gpus=2", "gpus"),
        ("target.gpus=1.5", "gpus"),
        ("placement=beside", "placement"),
        ("target.replicas=3,target.maxReplicas=2", "target.maxReplicas"),
        ("modelCache.prefetch=true", "modelCache.persistent"),
        ("ingress.enabled=true", "ingress.host"),
        ("ingress.enabled=true,ingress.host=llm.example", "ingress.tlsSecret"),
        ("options.keyless=true", "options.keyless"),
        ("redis.external=true,secrets.existingSecret=,secrets.apiKey=a,secrets.adminKey=b", "secrets.redisUrl"),
        ("kafka.tls=true", "kafka.servers"),
        ("options.api-key=x", "options.api-key"),
        ("retraining.enabled=true,learn=false", "retraining.enabled"),
        ("options.ssl_certfile=/cert.pem", "options.ssl_certfile"),
        ("options.draft_kv_cache_gb=6", "placement=split"),
        ("tls.host=llm.example", "tls.secret"),
        ("serviceAccountName=bucket,head.serviceAccountName=bucket", "must differ"),
    ],
)
def test_a_bad_value_is_named(setting, named):
    assert named in refusal(",".join([*(f"secrets.{name}={value}" for name, value in OWN_SECRETS.items()), setting]))


def test_the_compose_file_is_valid_and_needs_a_key():
    arguments = ["-f", ROOT / "compose.yaml", "config", "--services"]
    variables = {name: value for name, value in os.environ.items() if name != "OUTRIDER_ADMIN_KEY"}
    assert "choose a key" in run("docker-compose", *arguments, env=variables).stderr
    services = output_of("docker-compose", *arguments, env=variables | {"OUTRIDER_ADMIN_KEY": "key"})
    assert set(services.split()) == {"outrider", "kafka", "redis", "prometheus", "grafana"}


def test_compose_passes_on_every_option_that_is_set_and_no_other():
    def environment(variables):
        others = {name: value for name, value in os.environ.items() if not name.startswith("OUTRIDER_")}
        arguments = ["-f", ROOT / "compose.yaml", "config", "--format", "json"]
        config = json.loads(output_of("docker-compose", *arguments, env=others | variables))
        found = config["services"]["outrider"]["environment"]
        return {name: value for name, value in found.items() if name.startswith("OUTRIDER_") and value is not None}

    given = {variable_name(field): field for field in Settings.model_fields.keys() - {"host", "port", "state_dir"}}
    assert environment(given) == given | {"OUTRIDER_ALLOWED_HOSTS": "outrider,allowed_hosts"}
    assert environment({"OUTRIDER_ADMIN_KEY": "key"}) == {
        "OUTRIDER_ADMIN_KEY": "key",
        "OUTRIDER_ALLOWED_HOSTS": "outrider",
        "OUTRIDER_KAFKA": "kafka:9092",
        "OUTRIDER_REDIS": "redis://redis:6379/0",
    }


def test_adapters_reach_the_server_and_the_prefetch():
    adapters = {"name": "org/sql", "on-a-volume": "/adapters/support"}
    objects = render(model={"loraModules": adapters}, modelCache={"prefetch": True, "persistent": True})
    assert [(module.name, module.path) for module in settings(objects).lora_modules] == [*adapters.items()]
    [job] = [item for (kind, _), item in objects.items() if kind == "Job"]
    assert job["spec"]["template"]["spec"]["containers"][0]["command"][-1] == "--lora=org/sql"


def test_a_share_of_a_gpu_may_be_the_string_that_set_makes_of_it():
    assert render(placement="split", draft={"gpus": "0.5"}) == render(placement="split", draft={"gpus": 0.5})
