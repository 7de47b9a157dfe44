"""The layouts that the default values and the examples ask for, and the values for models and TLS."""

import re
from functools import cache

import pytest
from ray.serve.schema import ServeDeploySchema

from outrider.runner.memory import GIB
from outrider_cluster.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET, Settings
from outrider_learning.config import default_training_memory
from tests.helm.chart import EXAMPLES, container, groups, pod, render, serve_config, settings
from tests.tools import ROOT

# Qwen3's file stores its tied output layer a second time.
PARAMETERS = {DEFAULT_DRAFT: 135e6, "Qwen/Qwen3-0.6B": 752e6, "meta-llama/Llama-3.2-1B-Instruct": 1236e6}
GPU_BYTES = {"small-gpus": 24e9, "large-gpus": 80e9, "llama-70b": 80e9}  # by pool, or by example
SIDECAR_AND_OPERATOR = GIB

example = cache(render)


def requested(container):
    number, unit = re.fullmatch(r"(\d+)([MG])i", container["resources"]["requests"]["memory"]).groups()
    return int(number) << {"M": 20, "G": 30}[unit]


def count_gpus(objects):
    limits = {role: container(objects, role)["resources"]["limits"] for role in groups(objects)}
    return sum(
        group.get("replicas", 1) * limits[role].get("nvidia.com/gpu", 0) for role, group in groups(objects).items()
    )


@pytest.mark.parametrize(("name", "gpus"), [(None, 1), ("one-gpu", 1), ("cpu-trial", 0), ("llama-70b", 6)])
def test_gpus_reserved(name, gpus):
    assert count_gpus(example(name)) == gpus


@pytest.mark.parametrize("name", [None, *(path.stem for path in EXAMPLES)])
def test_the_trainers_pod_and_gpu_hold_a_job(name):
    objects = example(name)
    arguments = serve_config(objects)["applications"][0]["args"]
    budget = default_training_memory(PARAMETERS[arguments["draft"]])
    assert requested(container(objects, "trainer")) >= budget + 1.5 * GIB
    if arguments["trainer_gpus"]:
        assert GPU_BYTES[pod(objects, "trainer").get("nodeSelector", {}).get("pool", name)] >= budget


def test_the_cpu_trial_fits_a_node_of_32_gib():
    objects = example("cpu-trial")
    pods = [pod(objects, role) for role in groups(objects)]
    pods += [item["spec"]["template"]["spec"] for (kind, _), item in objects.items() if kind == "StatefulSet"]
    assert sum(requested(each) for spec in pods for each in spec["containers"]) + SIDECAR_AND_OPERATOR <= 28.3 * GIB


def test_pods_that_share_a_read_write_once_claim_share_a_node():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    own = {"labelSelector": {"matchLabels": {"a": "b"}}, "topologyKey": "zone"}
    cache_values = {"persistent": True, "prefetch": True, "accessMode": "ReadWriteOnce"}
    objects = render(modelCache=cache_values, target={"affinity": {"podAffinity": {required: [own]}}})
    templates = [group["template"] for group in groups(objects).values()]
    templates += [item["spec"]["template"] for (kind, _), item in objects.items() if kind == "Job"]
    for template in templates:
        rule, labels = template["spec"]["affinity"]["podAffinity"][required][-1], template["metadata"]["labels"]
        [expression] = rule["labelSelector"]["matchExpressions"]
        assert rule["topologyKey"] == "kubernetes.io/hostname"
        # The first pod is scheduled only if it matches its own rule.
        assert rule["labelSelector"]["matchLabels"].items() <= labels.items()
        assert labels[expression["key"]] in expression["values"]
    assert pod(objects, "target")["affinity"]["podAffinity"][required][0] == own


def test_the_head_mounts_the_checkpoints_and_joins_their_node_only_for_a_model_in_them():
    def sharers(objects):
        pods = {role: pod(objects, role) for role in groups(objects)}
        mounting = [role for role, spec in pods.items() if "checkpoints" in [each["name"] for each in spec["volumes"]]]
        assert mounting == [role for role, spec in pods.items() if "affinity" in spec]
        return mounting

    assert sharers(example("cpu-trial")) == ["gateway", "target", "trainer"]
    assert "head" in sharers(render("cpu-trial", model={"draft": "/checkpoints/exported"}))
    assert "affinity" not in pod(example(None), "gateway")


@pytest.mark.parametrize(
    "target", [f"{DEFAULT_TARGET}@main", f"{DEFAULT_TARGET}-GGUF:Q4_K_M", f"{DEFAULT_TARGET}-16k", "Qwen/Qwen3-8B"]
)
def test_a_target_alone_gets_the_draft_that_the_cli_gives_it(target):
    objects, drafts = render(model={"target": target}, placement="split"), Settings(target=target).drafts
    assert settings(objects).drafts == drafts
    assert count_gpus(objects) == 1 + len(drafts)
    if not drafts:
        assert list(groups(objects)) == ["head", "gateway", "target"]
        assert settings(objects).draft is None  # so that a target's MTP layer drafts


def test_the_name_the_rounding_and_the_tokenizer_reach_the_server_and_a_file_its_prefetch():
    model = {"target": "/files/m.gguf", "name": ["a", "b"], "quantize": "int8", "tokenizer": "org/tokenizer"}
    mount, volume = {"name": "files", "mountPath": "/files"}, {"name": "files", "nfs": {"server": "s", "path": "/"}}
    cache_values = {"persistent": True, "prefetch": True}
    objects = render(model=model, modelCache=cache_values, extraVolumes=[volume], extraVolumeMounts=[mount])
    found = settings(objects)
    assert (found.model_names, found.quantize, found.tokenizer) == (("a", "b"), "int8", "org/tokenizer")
    [job] = [item["spec"]["template"]["spec"] for (kind, _), item in objects.items() if kind == "Job"]
    assert volume in job["volumes"]
    for fetch in job["containers"][0], pod(objects, "target")["initContainers"][0]:
        assert fetch["command"][-2:] == ["/files/m.gguf", "--tokenizer=org/tokenizer"]
        assert mount in fetch["volumeMounts"]


def test_tls_reaches_every_proxy_the_probe_and_the_cron_job():
    objects = render(tls={"secret": "certificate", "host": "outrider.llm.svc"}, retraining={"enabled": True})
    options = ServeDeploySchema.model_validate(serve_config(objects)).http_options
    assert (options.ssl_certfile, options.ssl_keyfile) == ("/secrets/tls/tls.crt", "/secrets/tls/tls.key")
    mount = {"name": "tls", "mountPath": "/secrets/tls", "readOnly": True}
    for role in groups(objects):
        assert mount in container(objects, role)["volumeMounts"]
        assert {"name": "tls", "secret": {"secretName": "certificate"}} in pod(objects, role)["volumes"]
    assert container(objects, "gateway")["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"

    job = objects["CronJob", "outrider-retrain"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    [train] = job["containers"]
    assert train["command"][-1] == "https://outrider.llm.svc:8000" and mount in train["volumeMounts"]
    assert {"name": "SSL_CERT_FILE", "value": options.ssl_certfile} in train["env"]
    assert [item["key"] for item in job["volumes"][0]["secret"]["items"]] == ["tls.crt"]  # and not the key


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    assert re.search(
        r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", (ROOT / "Dockerfile").read_text(), re.MULTILINE
    )
