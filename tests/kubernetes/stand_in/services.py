"""Stands in for kube-proxy and the cluster's DNS, from the EndpointSlices that the real controller writes."""

import asyncio
import random
import subprocess
import threading
from functools import partial

_HOSTS_BYTES = 1 << 14


class Services:
    """As with kube-proxy, each connection goes to one ready endpoint, and stays with it whatever changes later."""

    def __init__(self, kubernetes, folder):
        self._services, self._slices, self._listeners, self._pods = {}, {}, {}, {}
        self.hosts_file = folder / "hosts"
        self.hosts_file.touch()
        self._write_hosts()
        subprocess.run(["mount", "--bind", self.hosts_file, "/etc/hosts"], check=True)  # in this mount namespace only
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        kubernetes.watch("/api/v1/services", partial(self._record, self._services))
        kubernetes.watch("/apis/discovery.k8s.io/v1/endpointslices", partial(self._record, self._slices))

    def add_pod(self, name, address):
        self._pods[name[:63]] = address
        asyncio.run_coroutine_threadsafe(self._update(), self._loop).result()

    def _record(self, items, item, exists):
        key = item["metadata"]["namespace"], item["metadata"]["name"]
        items[key] = item
        if not exists:
            del items[key]
        asyncio.run_coroutine_threadsafe(self._update(), self._loop).result()

    async def _update(self):
        self._write_hosts()
        wanted = {
            (service["spec"]["clusterIP"], port["port"]): (key, port.get("name", ""))
            for key, service in list(self._services.items())
            for port in service["spec"].get("ports", [])
            if service["spec"].get("clusterIP", "None") != "None"
        }
        self._routes = wanted
        for address in self._listeners.keys() - wanted.keys():
            (await self._listeners.pop(address)).close()
        for address in wanted.keys() - self._listeners.keys():
            self._listeners[address] = asyncio.create_task(
                asyncio.start_server(partial(self._route, address), *address)
            )

    def _endpoints(self, service, port_name=None):
        """Returns the ready ones, or else those that still serve while they terminate."""
        found = [
            (endpoint["conditions"], (endpoint["addresses"][0], port["port"]))
            for (namespace, _), part in list(self._slices.items())
            if (namespace, part["metadata"]["labels"].get("kubernetes.io/service-name")) == service
            for port in part["ports"] or []
            if port_name in (None, port["name"])
            for endpoint in part["endpoints"] or []
        ]
        ready = [address for conditions, address in found if conditions["ready"]]
        return ready or [address for conditions, address in found if conditions.get("serving")]

    async def _route(self, address, client_reader, client):
        try:
            endpoint = random.choice(self._endpoints(*self._routes[address]))
            pod_reader, pod = await asyncio.open_connection(*endpoint)
        except (LookupError, OSError):
            client.transport.abort()
            return
        await asyncio.gather(_copy(client_reader, pod), _copy(pod_reader, client))
        client.close()
        pod.close()

    def _write_hosts(self):
        lines = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in list(self._pods.items()))]
        for (namespace, name), service in list(self._services.items()):
            addresses = {service["spec"].get("clusterIP", "None")} - {"None"}
            for address in addresses or {address for address, _ in self._endpoints((namespace, name))}:
                suffixes = (f".{namespace}.svc.cluster.local", f".{namespace}.svc", f".{namespace}", "")
                lines.append(" ".join([address, *(name + suffix for suffix in suffixes)]))
        with self.hosts_file.open("r+b") as file:  # it is mounted, so it is overwritten and never empty
            file.write("\n".join(lines).ljust(_HOSTS_BYTES, "\n").encode())


async def _copy(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.transport.abort()
