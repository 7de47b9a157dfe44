"""Renders the chart."""

import json

import yaml

from outrider_cluster.config.loading import load_arguments
from tests.tools import ROOT, output_of, run

CHART = ROOT / "helm" / "outrider"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))

# A render with no cluster to ask makes no passwords.
OWN_SECRETS = {"existingSecret": "keys", "servicesSecret": "passwords"}


def render(example=None, **values):
    """The objects, by kind and name."""
    values.setdefault("secrets", OWN_SECRETS)
    files = ["-f", CHART / "examples" / f"{example}.yaml"] if example else []
    text = output_of("helm", "template", "outrider", CHART, "-n", "llm", *files, "-f", "-", input=json.dumps(values))
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


def refusal(setting):
    """What Helm says of a `--set`."""
    result = run("helm", "template", "outrider", CHART, "--set", setting)
    assert result.returncode != 0
    return result.stderr


def ray_service(objects):
    return objects["RayService", "outrider"]["spec"]


def serve_config(objects):
    return yaml.safe_load(ray_service(objects)["serveConfigV2"])


def groups(objects):
    cluster = ray_service(objects)["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"]} | {group["groupName"]: group for group in cluster["workerGroupSpecs"]}


def pod(objects, role):
    return groups(objects)[role]["template"]["spec"]


def container(objects, role):
    return pod(objects, role)["containers"][0]


def settings(objects):
    return load_arguments(serve_config(objects)["applications"][0]["args"])
