"""A listener's address, and how a caller connects to it: each side first shows its half of the address's secret."""

import asyncio
import hmac
import socket
from dataclasses import dataclass, field

from outrider_services.rpc.timeout import PeerTimeout

PROOF_BYTES = 32
HANDSHAKE_S = 5


@dataclass(frozen=True)
class Address:
    replica: str
    host: str
    port: int
    caller_proof: bytes = field(repr=False)
    listener_proof: bytes = field(repr=False)

    @property
    def probe_proof(self) -> bytes:
        """What a caller shows in place of `caller_proof` to ask only whether the replica works."""
        return hmac.digest(self.caller_proof, b"probe", "sha256")


async def probe(address: Address, timeout: float) -> bool:
    """Returns whether the replica passes its listener's check in time."""
    try:
        _, writer = await open_streams(address, address.probe_proof, timeout)
    except OSError:
        return False
    writer.close()
    return True


async def open_streams(
    address: Address, proof: bytes, timeout: float
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """It takes no thread, since any number of the listed replicas may be frozen or out of reach."""
    async with PeerTimeout(timeout).waiting():
        reader, writer = await asyncio.open_connection(address.host, address.port)
        try:
            writer.write(proof)
            try:
                answer = await reader.readexactly(PROOF_BYTES)
            except asyncio.IncompleteReadError:
                answer = b""
            _require_listener(address, answer)
        except BaseException:
            writer.transport.abort()
            raise
    return reader, writer


def open_socket(address: Address) -> socket.socket:
    connection = socket.create_connection((address.host, address.port), HANDSHAKE_S)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(address.caller_proof)
        proof = b""
        while len(proof) < PROOF_BYTES and (piece := connection.recv(PROOF_BYTES - len(proof))):
            proof += piece
        _require_listener(address, proof)
    except OSError:
        connection.close()
        raise
    return connection


def _require_listener(address: Address, proof: bytes) -> None:
    if not hmac.compare_digest(proof, address.listener_proof):  # the port may have a new owner
        raise ConnectionError(f"{address.host}:{address.port} is not the replica {address.replica}")
