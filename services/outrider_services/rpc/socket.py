"""Direct TCP connections between replicas, for the messages of every step.

A Ray call takes milliseconds, and cannot be addressed to a replica that is draining. So Ray only hands out addresses.
Messages are pickles, as Ray's own are: each side must first show its half of the secret that came with the address.
"""

import asyncio
import hmac
import logging
import pickle
import secrets
import struct
import time
from collections.abc import Awaitable, Callable
from typing import Any

from outrider.errors import first_line
from outrider_services.rpc.address import HANDSHAKE_S, PROOF_BYTES, Address, open_socket, open_streams
from outrider_services.rpc.timeout import PeerTimeout

logger = logging.getLogger(__name__)

_LENGTH = struct.Struct("!I")


class BadMessage(ConnectionError):
    """A message does not unpickle, as may happen between two releases. The connection is then of no more use."""


class Peer:
    """A connection for use on an event loop. `receive` raises OSError once the connection has ended.

    `send` never waits, since one slow peer must not hold up the others. Its owner watches `unsent_bytes`.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, address: Address) -> "Peer":
        return cls(*await open_streams(address, address.caller_proof, HANDSHAKE_S))

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(pack(message))

    async def receive(self) -> Any:
        try:
            [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return _unpack(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            raise ConnectionError("the other side closed the connection") from None

    def close(self) -> None:
        """Closes the connection once the buffered data has been sent."""
        self._writer.close()

    def abort(self) -> None:
        """Closes it at once. With a peer that does not read, `close` would keep the buffered data for ever."""
        self._writer.transport.abort()


class BlockingPeer:
    """A connection for the engine's thread, which then need not wait for another thread to get the GIL."""

    def __init__(self, address: Address) -> None:
        self._socket = open_socket(address)
        self._buffer = bytearray()

    @property
    def is_closed(self) -> bool:
        return self._socket.fileno() < 0

    def send(self, message: object, timeout: float) -> None:
        self._socket.settimeout(timeout)
        self._socket.sendall(pack(message))

    def receive(self, timeout: float) -> Any:
        """Returns the next message, or None if no whole one came in time."""
        end = time.monotonic() + timeout
        while (message := self._take()) is None:
            self._socket.settimeout(max(0.0, end - time.monotonic()))
            try:
                piece = self._socket.recv(1 << 16)
            except (TimeoutError, BlockingIOError):
                return None
            if not piece:
                raise ConnectionError("the other side closed the connection")
            self._buffer += piece
        return message

    def close(self) -> None:
        self._socket.close()

    def _take(self) -> Any:
        if len(self._buffer) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
        if len(self._buffer) < end:
            return None
        payload, self._buffer = self._buffer[_LENGTH.size : end], self._buffer[end:]
        return _unpack(payload)


class Listener:
    """Runs `serve` for each caller that knows the secret, until either side ends the connection."""

    def __init__(
        self, serve: Callable[[Peer], Awaitable[None]], check: Callable[[], Awaitable[object]] | None = None
    ) -> None:
        """A probe is answered once `check` has returned."""
        self._serve = serve
        self._check = check
        self.peers: set[Peer] = set()

    async def start(self, replica: str, host: str) -> None:
        self._server = await asyncio.start_server(self._accept, host, 0)
        port = self._server.sockets[0].getsockname()[1]
        self.address = Address(replica, host, port, *(secrets.token_bytes(PROOF_BYTES) for _ in range(2)))

    def close(self) -> None:
        self._server.close()
        for peer in self.peers:
            peer.close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer(reader, writer)
        try:
            async with PeerTimeout(HANDSHAKE_S).waiting():
                proof = await reader.readexactly(PROOF_BYTES)
                if hmac.compare_digest(proof, self.address.probe_proof):
                    if self._check:
                        await self._check()
                    writer.write(self.address.listener_proof)
            if hmac.compare_digest(proof, self.address.caller_proof):
                writer.write(self.address.listener_proof)
                self.peers.add(peer)
                await self._serve(peer)
        except Exception as error:
            if isinstance(error, BadMessage) or not isinstance(error, OSError | asyncio.IncompleteReadError):
                logger.exception("hanging up on a replica, which will connect again")
        finally:
            self.peers.discard(peer)
            peer.abort()


def pack(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


def _unpack(payload: bytes | bytearray) -> Any:
    try:
        return pickle.loads(payload)
    except Exception as error:  # unpickling can raise anything
        raise BadMessage(f"it sent a message that cannot be read: {first_line(error)}") from error
