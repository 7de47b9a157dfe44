"""Turns a pod's spec into what its processes get: variables, and a folder for each volume."""

import re
from base64 import b64decode
from pathlib import Path

from tests.kubernetes.control_plane import API_SERVICE


class MissingError(Exception):
    """A Secret, a ConfigMap or a key does not exist yet. A kubelet tries again."""


def expand(text, environment):
    """$(NAME) is a variable's value, if it has one, and $$ is a dollar sign."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: environment.get(match[1], match[0]) if match[1] else "$", text)


class PodSpec:
    def __init__(self, kubernetes, pod, address):
        self._kubernetes, self._pod, self._address = kubernetes, pod, address
        self._namespace = pod["metadata"]["namespace"]

    def environment(self, container):
        assert "envFrom" not in container, "the stand-in lacks envFrom"
        environment = {"KUBERNETES_SERVICE_HOST": API_SERVICE}
        environment |= dict.fromkeys(["KUBERNETES_SERVICE_PORT", "KUBERNETES_SERVICE_PORT_HTTPS"], "443")
        for entry in container.get("env", []):
            match entry.get("valueFrom"):
                case None:
                    environment[entry["name"]] = expand(entry.get("value", ""), environment)
                case {"fieldRef": {"fieldPath": path}}:
                    environment[entry["name"]] = self._field(path)
                case {"secretKeyRef": {"name": name, "key": key} as source}:
                    if (value := self._secret(name, source.get("optional")).get(key)) is not None:
                        environment[entry["name"]] = value.decode()
                    elif not source.get("optional"):
                        raise MissingError(f"the Secret {name} has no {key}")
                case other:
                    raise NotImplementedError(other)
        return environment

    def mount(self, volume, folder):
        """Returns the volume's folder: `folder`, unless it is a claim's."""
        if claim := volume.get("persistentVolumeClaim"):
            name = self._read("persistentvolumeclaims", claim["claimName"])["spec"]["volumeName"]
            return Path(self._kubernetes.get(f"/api/v1/persistentvolumes/{name}")["spec"]["hostPath"]["path"])
        folder.mkdir(parents=True, exist_ok=True)
        for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
            for name, content in self._files(source).items():
                (folder / name).write_bytes(content)
        return folder

    def _files(self, source):
        match source:
            case {"emptyDir": _}:
                return {}
            case {"serviceAccountToken": {"path": path}}:
                return {
                    path: self._kubernetes.token_of(self._namespace, self._pod["spec"]["serviceAccountName"]).encode()
                }
            case {"downwardAPI": {"items": items}}:
                return {item["path"]: self._field(item["fieldRef"]["fieldPath"]).encode() for item in items}
            case {"secret": details}:
                files = self._secret(details.get("secretName") or details["name"], details.get("optional"))
            case {"configMap": details}:
                files = {key: text.encode() for key, text in self._read("configmaps", details["name"])["data"].items()}
            case _:
                raise NotImplementedError(source)
        return {item["path"]: files[item["key"]] for item in details["items"]} if "items" in details else files

    def _field(self, path):
        if path == "status.podIP":
            return self._address
        value = self._pod
        for quoted, plain in re.findall(r"\['(.*?)'\]|(\w+)", path):
            value = value.get(quoted or plain, "")
        return value

    def _secret(self, name, is_optional):
        return {
            key: b64decode(value) for key, value in self._read("secrets", name, is_optional).get("data", {}).items()
        }

    def _read(self, kind, name, is_optional=False):
        item = self._kubernetes.get(f"/api/v1/namespaces/{self._namespace}/{kind}/{name}")
        if item is None and not is_optional:
            raise MissingError(f"{kind}/{name} does not exist")
        return item or {}
