"""Takes a pod through its life as a kubelet does, and reports its status."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.kubernetes.stand_in.container import Container
from tests.kubernetes.stand_in.network import pod_network
from tests.kubernetes.stand_in.pod_spec import MissingError, PodSpec

_RETRY_S = 2
# Ray gives a node 30 s to start, which a few cores cannot do for every pod at once.
_START_GAP_S, _starting = 5, threading.Lock()


class Pod:
    def __init__(self, kubernetes, services, item, folder):
        self._kubernetes, self._services, self._item, self._spec = kubernetes, services, item, item["spec"]
        self.name, self.folder, self.hosts_file = item["metadata"]["name"], folder, services.hosts_file
        self.user = self._spec.get("securityContext", {}).get("runAsUser", 1000)
        self._path = f"/api/v1/namespaces/{item['metadata']['namespace']}/pods/{self.name}"
        self._statuses = {
            spec["name"]: {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
            | {"ready": False, "state": {"waiting": {}}}
            for spec in self._spec.get("initContainers", []) + self._spec["containers"]
        }
        self._phase, self._containers, self._lock = "Pending", [], threading.RLock()
        self._is_deleted = threading.Event()

    def run(self):
        """Returns once the pod has been deleted."""
        with pod_network(self.name) as (self.address, self.enter):
            self._services.add_pod(self.name, self.address)
            self._report()
            spec = PodSpec(self._kubernetes, self._item, self.address)
            self.volumes = self._once_possible(
                lambda: {
                    volume["name"]: spec.mount(volume, self.folder / "volumes" / volume["name"])
                    for volume in self._spec.get("volumes", [])
                }
            )
            policy = self._spec["restartPolicy"]
            init_policy = "Never" if policy == "Never" else "OnFailure"
            has_passed = all(self._keep(spec, entry, init_policy) for entry in self._spec.get("initContainers", []))
            if has_passed:
                with _starting:
                    self._is_deleted.wait(_START_GAP_S)
                self._phase = "Running"
                with ThreadPoolExecutor() as threads:
                    runs = [threads.submit(self._keep, spec, entry, policy) for entry in self._spec["containers"]]
                has_passed = all(run.result() for run in runs)
        self._phase = "Succeeded" if has_passed else "Failed"
        self._report()
        self._is_deleted.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._item["metadata"]["uid"]}}
        self._kubernetes.http.request("DELETE", self._path, json=options)

    def delete(self, grace_seconds):
        with self._lock:
            if not self._is_deleted.is_set():
                self._is_deleted.set()
                for container in self._containers:
                    threading.Thread(target=container.stop, args=[grace_seconds], daemon=True).start()

    def _once_possible(self, make):
        while True:
            try:
                return make()
            except MissingError as error:
                self._kubernetes.patch(f"{self._path}/status", {"status": {"message": str(error)}})
                if self._is_deleted.wait(_RETRY_S):
                    return None

    def _keep(self, spec, entry, policy):
        """Runs a container, and again as the policy says. Returns whether it ended well."""
        status = self._statuses[entry["name"]]
        while True:
            environment = self._once_possible(lambda: spec.environment(entry))
            with self._lock:
                if self._is_deleted.is_set():
                    return False
                container = Container(entry, self, environment)
                container.start()
                self._containers.append(container)
            self._report(status, state={"running": {"startedAt": _now()}}, ready="readinessProbe" not in entry)
            for kind in entry.keys() & {"readinessProbe", "livenessProbe"}:
                threading.Thread(target=self._probe, args=[container, kind, status], daemon=True).start()
            code = container.process.wait()
            self._report(status, state={"terminated": {"exitCode": code, "finishedAt": _now()}}, ready=False)
            if policy == "Never" or (policy, code) == ("OnFailure", 0) or self._is_deleted.wait(_RETRY_S):
                return code == 0
            status["restartCount"] += 1

    def _probe(self, container, kind, status):
        probe, failures = container.spec[kind], 0
        time.sleep(probe.get("initialDelaySeconds", 0))
        while container.process.poll() is None:
            failures = 0 if container.passes(probe, probe["timeoutSeconds"]) else failures + 1
            has_failed = failures >= probe["failureThreshold"]
            if kind == "livenessProbe" and has_failed and not self._is_deleted.is_set():
                container.stop(self._spec["terminationGracePeriodSeconds"])
            elif kind == "readinessProbe" and (has_failed if status["ready"] else not failures):
                self._report(status, ready=not failures and container.process.poll() is None)
            time.sleep(probe["periodSeconds"])

    def _report(self, changed=None, **changes):
        with self._lock:
            (changed or {}).update(changes)
            initial, main = (
                [self._statuses[entry["name"]] for entry in self._spec.get(key, [])]
                for key in ("initContainers", "containers")
            )
            is_ready = all(status["ready"] for status in main)
            conditions = {"Initialized": self._phase != "Pending", "ContainersReady": is_ready, "Ready": is_ready}
            status = {
                "phase": self._phase,
                "podIP": self.address,
                "podIPs": [{"ip": self.address}],
                "conditions": [{"type": kind, "status": str(value)} for kind, value in conditions.items()],
                "initContainerStatuses": initial,
                "containerStatuses": main,
            }
            # A StatefulSet's next pod has the same name, and the id keeps this report from it.
            self._kubernetes.patch(
                f"{self._path}/status", {"metadata": {"uid": self._item["metadata"]["uid"]}, "status": status}
            )


def _now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
