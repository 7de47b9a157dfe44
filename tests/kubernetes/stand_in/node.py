"""A stand-in for a node's kubelet and its volume provisioner, for where no container engine runs.

It enforces no limit on CPU, memory or disk, and no NetworkPolicy. Its GPUs are only a count.
"""

import threading

from tests.kubernetes.stand_in.pod import Pod
from tests.kubernetes.stand_in.services import Services

_NAME = "stand-in"
_CAPACITY = {"cpu": "64", "memory": "512Gi", "nvidia.com/gpu": "16", "pods": "110", "ephemeral-storage": "1Ti"}


class StandInNode:
    def __init__(self, kubernetes, folder):
        self._kubernetes, self.folder, self._pods = kubernetes, folder, {}
        self._services = Services(kubernetes, folder)
        status = {"capacity": _CAPACITY, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": _NAME, "labels": {"kubernetes.io/hostname": _NAME}}
        kubernetes.create("/api/v1/nodes", {"metadata": metadata, "status": status})
        kubernetes.patch(f"/api/v1/nodes/{_NAME}", {"spec": {"taints": []}})
        kubernetes.watch("/api/v1/persistentvolumeclaims", self._provision)
        kubernetes.watch("/api/v1/pods", self._follow)

    def folder_of(self, claim):
        return self.folder / "claims" / claim["metadata"]["uid"]

    def _provision(self, claim, exists):
        if exists and not (folder := self.folder_of(claim)).exists():
            folder.mkdir(parents=True)
            spec = {
                "capacity": claim["spec"]["resources"]["requests"],
                "accessModes": claim["spec"]["accessModes"],
                "hostPath": {"path": str(folder)},
                "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            }
            self._kubernetes.create("/api/v1/persistentvolumes", {"metadata": {"name": folder.name}, "spec": spec})

    def _follow(self, item, exists):
        metadata = item["metadata"]
        if item["spec"].get("nodeName") != _NAME:
            return
        if (uid := metadata["uid"]) not in self._pods:
            folder = self.folder / "pods" / f"{metadata['name']}-{uid[:4]}"
            self._pods[uid] = Pod(self._kubernetes, self._services, item, folder)
            threading.Thread(target=self._pods[uid].run, daemon=True).start()
        if "deletionTimestamp" in metadata or not exists:
            self._pods[uid].delete(metadata.get("deletionGracePeriodSeconds", 0))
