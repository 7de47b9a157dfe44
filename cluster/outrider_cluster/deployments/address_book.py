"""The addresses of the running targets and drafts, as Serve last pushed them to this process.

Each replica gives Serve its address once, as metadata. That holds its listener's secrets, so it must never be logged.
Serve sends it only to the holders of a handle, who need Ray's token.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from ray.serve.config import RequestRouterConfig

from outrider_services.rpc.address import Address

_addresses: dict[str, list[Address]] = {}  # by role; a router may replace a list from another thread


def router_config(role: str) -> RequestRouterConfig:
    """Returns the router's settings for a deployment whose replicas are to be listed here."""
    router = "outrider_cluster.deployments.router:AddressRouter"
    return RequestRouterConfig(request_router_class=router, request_router_kwargs={"role": role})  # type: ignore[arg-type]


def to_metadata(address: Address) -> dict[str, Any]:
    """Serve requires values that JSON can hold."""
    proofs = {"caller_proof": address.caller_proof.hex(), "listener_proof": address.listener_proof.hex()}
    return {"replica": address.replica, "host": address.host, "port": address.port, **proofs}


def update(role: str, replicas: Iterable[Mapping[str, Any]]) -> None:
    """A replica of an earlier release has no metadata."""
    _addresses[role] = [_from_metadata(metadata) for metadata in replicas if metadata]


def read(role: str) -> list[Address]:
    return _addresses.get(role, [])


def _from_metadata(metadata: Mapping[str, Any]) -> Address:
    proofs = (bytes.fromhex(metadata[name]) for name in ("caller_proof", "listener_proof"))
    return Address(metadata["replica"], metadata["host"], metadata["port"], *proofs)
